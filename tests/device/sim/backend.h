// A backend that uses streams, Works and futures as ProcessGroupNCCL does. Its ranks meet, but move no data.
#pragma once

#include <c10/core/StreamGuard.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "streams.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline std::atomic<int64_t> transfer_ns{2'000'000};

// It holds its tensors. Its future is complete as soon as the work is queued, and `wait` holds up a stream.
class Work final : public c10d::Work {
 public:
  Work(const c10::Stream& stream, Tensors tensors, bool is_message)
      : c10d::Work(-1, c10d::OpType::UNKNOWN, "sim:work"), device_(stream.device()), end_(stream) {
    books.works++;
    // As in NCCL's backend, a lone message ends its profiling range back on the caller's stream.
    if (recordFunctionEndCallback_ && is_message) recordFunctionEndCallback_();
    const c10::StreamGuard guard(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    if (recordFunctionEndCallback_ && !is_message) recordFunctionEndCallback_();
    future_->markCompleted(std::move(tensors));
  }
  ~Work() override { books.works--; }

  bool isCompleted() override { return end_.is_reached(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  bool wait(std::chrono::milliseconds) override {
    end_.hold(current_stream(device_));
    return true;
  }

 private:
  const c10::Device device_;
  const Stamp end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Backend final : public c10d::Backend {
 public:
  // All members map the same `file`.
  Backend(const std::string& file, int rank, int size) : c10d::Backend(rank, size) {
    const int fd = open(file.c_str(), O_RDWR | O_CREAT, 0600);
    const size_t nbytes = (1 + 2 * size * size) * size * kKept * sizeof(Arrival);
    TORCH_CHECK(fd >= 0 && ftruncate(fd, nbytes) == 0, "cannot make ", file);
    arrivals_ = static_cast<Arrival*>(mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    close(fd);
  }

  const std::string getBackendName() const override { return "simccl"; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return counts_[0]; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective(tensors, options.asyncOp);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective(tensors, options.asyncOp);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective(tensors, options.asyncOp);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor&, const c10d::AllgatherOptions& options) override {
    return collective({output}, options.asyncOp);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor&,
                                const c10d::ReduceScatterOptions& options) override {
    return collective({output}, options.asyncOp);
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override {
    launch({meeting(0, {})}, current_stream(), {}, -1);
    Guard().synchronizeStream(current_stream());
    return nullptr;
  }
  WorkPtr send(Tensors& tensors, int to, int) override { return message(tensors, rank_, to); }
  WorkPtr recv(Tensors& tensors, int from, int) override { return message(tensors, from, rank_); }

  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    const auto meetings = *std::exchange(batch_, {});
    return launch(meetings, own_stream(kType, -1), {}, -1);
  }

 private:
  static constexpr int kKept = 64;
  struct Arrival {
    std::atomic<int64_t> number, time_ns;
  };
  struct Meeting {
    int64_t number;
    Arrival* own;
    std::vector<Arrival*> all;
  };

  WorkPtr collective(Tensors tensors, bool is_async) {
    if (batch_) {
      batch_->push_back(meeting(0, {}));
      return nullptr;
    }
    const auto device = tensors.at(0).device();
    const c10::DeviceGuard guard(device);
    auto work = launch({meeting(0, {})}, is_async ? own_stream(device, -1) : current_stream(), tensors, -1);
    return is_async ? work : nullptr;
  }

  // Messages that are not batched have a communicator for each pair, with a stream of its own.
  WorkPtr message(Tensors tensors, int from, int to) {
    const auto device = tensors.at(0).device();
    const auto both = meeting(1 + from * size_ + to, {from, to});
    const int peer = from + to - rank_;
    if (!batch_ && !streams_.contains(peer)) connect(peer);
    if (!batch_) return launch({both}, own_stream(device, peer), tensors, peer);
    batch_->push_back(both);
    return nullptr;
  }

  // That holds the host until the peer's is there too.
  void connect(int peer) {
    const auto both = meeting(1 + (size_ + std::min(rank_, peer)) * size_ + std::max(rank_, peer), {rank_, peer});
    both.own->number = both.number;
    for (const Arrival* other : both.all) {
      while (!other->number) usleep(500);
    }
  }

  c10::Stream own_stream(c10::Device device, int peer) {
    if (!streams_.contains(peer)) streams_.emplace(peer, Guard().getNewStream(device, 0));
    const auto stream = streams_.at(peer);
    // A graph's capture spreads to the streams that wait for it.
    if (Stream::of(current_stream(device)).is_capturing) return current_stream(device);
    Stamp(current_stream(device)).hold(stream);
    return stream;
  }

  Meeting meeting(int channel, std::vector<int> members) {
    for (int rank = 0; !channel && rank < size_; rank++) members.push_back(rank);
    const int64_t number = ++counts_[channel];
    const auto place = [&](int rank) { return arrivals_ + (channel * size_ + rank) * kKept + number % kKept; };
    Meeting made{number, place(rank_), {}};
    for (const int rank : members) made.all.push_back(place(rank));
    return made;
  }

  // A communicator runs one kernel at a time, whichever streams they are on.
  WorkPtr launch(std::vector<Meeting> meetings, c10::Stream stream, Tensors tensors, int communicator) {
    if (latest_.contains(communicator)) latest_.at(communicator).hold(stream);
    Stream::of(stream).put([meetings, length_ns = transfer_ns.load()](int64_t& clock_ns) {
      for (const auto& meeting : meetings) meeting.own->time_ns = clock_ns, meeting.own->number = meeting.number;
      for (const auto& meeting : meetings) {
        for (const Arrival* other : meeting.all) {
          while (other->number < meeting.number) usleep(500);
          clock_ns = std::max(clock_ns, other->time_ns.load());
        }
      }
      clock_ns += length_ns;
    });
    latest_.insert_or_assign(communicator, Stamp(stream));
    return c10::make_intrusive<Work>(stream, std::move(tensors), communicator >= 0);
  }

  Arrival* arrivals_;
  std::map<int, int64_t> counts_;
  std::map<int, c10::Stream> streams_;
  std::map<int, Stamp> latest_;
  std::optional<std::vector<Meeting>> batch_;
};

}  // namespace sim
