// Capture and replay, with CUDA's rules on what spoils a capture. Branches overlap in a replay.
#pragma once

#include "streams.h"

namespace stand_in {

using Work = std::function<void(Stream&)>;        // queues tasks, now or at each replay
using Progress = std::map<const Stream*, int>;    // how many nodes of each captured stream come before

struct Graph;

struct Event {
  int device;
  bool is_timed;
  std::shared_ptr<Recording> recording;
  // If it was last recorded in a capture, where it is only an edge of the graph.
  Graph* graph = nullptr;
  size_t edge = 0;
  Progress after;
};

struct Node {
  enum Kind { kWork, kEventRecord, kEdgeFrom, kEdgeTo } kind;
  const Stream* branch;
  Work work;
  Event* event;
  size_t edge;
};

struct Graph {
  const Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Node> nodes;
  std::map<const Stream*, Progress> branches{{origin, {}}};
  bool is_spoilt = false, is_destroyed = false;

  void add(Node node) {
    if (node.kind <= Node::kEventRecord) branches[node.branch][node.branch]++;
    nodes.push_back(std::move(node));
  }

  void record(Event& event, const Stream& stream) {
    event.graph = this, event.edge = nodes.size(), event.after = branches[&stream];
    add({Node::kEdgeFrom, &stream, {}, nullptr, event.edge});
  }

  void wait(const Event& event, const Stream& stream) {
    auto& progress = branches[&stream];
    for (auto [other, count] : event.after) progress[other] = std::max(progress[other], count);
    add({Node::kEdgeTo, &stream, {}, nullptr, event.edge});
  }

  bool is_joined() {
    return std::ranges::all_of(branches, [&](auto& own) { return branches[origin][own.first] == own.second[own.first]; });
  }
};

struct Executable {
  const Graph& graph;
  std::vector<Node> nodes = graph.nodes;
  std::map<const Stream*, Stream> branches;

  void launch(Stream& origin) {
    std::map<size_t, std::shared_ptr<Recording>> edges;
    for (const Node& node : nodes) {
      Stream& stream = node.branch == graph.origin ? origin : branches[node.branch];
      if (node.kind == Node::kWork) node.work(stream);
      if (node.kind == Node::kEventRecord) node.event->recording = devices.record(stream), node.event->graph = nullptr;
      if (node.kind == Node::kEdgeFrom) edges[node.edge] = devices.record(stream);
      if (node.kind == Node::kEdgeTo) devices.wait(stream, edges[node.edge]);
    }
  }
};

inline Graph* capture = nullptr;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

inline bool is_captured(const Stream& stream) { return capture && capture->branches.contains(&stream); }

inline void submit(Stream& stream, Work work) {
  is_captured(stream) ? capture->add({Node::kWork, &stream, std::move(work)}) : work(stream);
}

inline cudaError_t spoil_capture(const char* call) {
  fprintf(stderr, "stand-in: %s has spoilt a capture\n", call);
  capture->is_spoilt = true;
  return cudaErrorStreamCaptureUnsupported;
}

// Whether this thread may make no call that waits for a device, or asks how far it is.
inline bool is_restricted() {
  if (!capture || thread_mode == cudaStreamCaptureModeRelaxed || capture->mode == cudaStreamCaptureModeRelaxed) return false;
  const bool is_global = thread_mode == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
  return is_global || capture->thread == std::this_thread::get_id();
}

}  // namespace stand_in
