// Records the start, the wait and the end of one c10d call. Nothing here touches Python.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>

#include "event_pool.h"
#include "ring_writer.h"

// These are declared here because their headers would double the time of the build.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}
namespace c10d {
C10_EXPORT void unregister_work(const c10::intrusive_ptr<Work>& work);
C10_EXPORT bool allow_inflight_collective_as_graph_input();
}  // namespace c10d

namespace collexport {

// It refers to no tensor and no Work, so it keeps none of the job's memory alive.
struct TrackedCall {
  std::shared_ptr<RingWriter> writer;
  int64_t flags, number, operation, group, description, nbytes, peer, tag, sequence;
  EventPool* pool;  // null unless the call is timed on a device
  std::atomic<bool> is_open{true};

  void record(int64_t phase, int64_t more_flags = 0, std::optional<Handle> stream = {}) const {
    const int64_t time_ns = now_ns();
    if (stream) more_flags |= pool->record(*stream) << LEAD_SHIFT;
    writer->put({phase, time_ns, flags | more_flags, torch::autograd::get_current_graph_task_id(), number,
                 operation, group, description, nbytes, peer, tag, sequence});
  }

  void end(int64_t more_flags = 0, std::optional<Handle> stream = {}) {
    if (is_open.exchange(false)) record(PHASE_END, more_flags, stream);
  }

  std::optional<Handle> current_stream() const {
    return pool ? std::optional(pool->current_stream()) : std::nullopt;
  }
};

using namespace c10d;  // as in the header that work_methods.inc is made from

template <typename Function>
struct Parameter;
template <typename T>
struct Parameter<void(T)> {
  using Type = T;
};

// Passes every virtual method on to the backend's Work. work_methods.py writes those from torch's header.
class ForwardingWork : public c10d::Work {
 public:
  explicit ForwardingWork(c10::intrusive_ptr<c10d::Work> work)
      : Work(-1, work->retrieveOpType()), work_(std::move(work)) {}

#include "work_methods.inc"

 protected:
  const c10::intrusive_ptr<c10d::Work> work_;
};

// Stands in for the backend's Work, since only `wait()` ends a send, a receive or a reduce-scatter on gloo.
// It lives for as long as the caller holds it, just as the backend's Work would.
class TrackedWork final : public ForwardingWork {
 public:
  TrackedWork(c10::intrusive_ptr<c10d::Work> work, std::shared_ptr<TrackedCall> call, bool ends_by_itself)
      : ForwardingWork(std::move(work)), call_(std::move(call)), ends_by_itself_(ends_by_itself) {}

  ~TrackedWork() override {
    if (!ends_by_itself_) call_->end(FLAG_UNTIMED);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!(call_->flags & FLAG_BLOCKING) && !was_waited_for_.exchange(true)) {
      call_->record(PHASE_WAIT, 0, call_->current_stream());
    }
    bool result;
    try {
      result = work_->wait(timeout);
    } catch (...) {
      call_->end(FLAG_FAILED);
      throw;
    }
    call_->end();
    leave_registry();
    return result;
  }

  void synchronize() override {
    work_->synchronize();
    leave_registry();
  }

 private:
  // The backend's Work unregisters itself, but torch has registered this wrapper instead.
  void leave_registry() {
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    }
  }

  const std::shared_ptr<TrackedCall> call_;
  const bool ends_by_itself_;
  std::atomic<bool> was_waited_for_{false};
};

}  // namespace collexport
