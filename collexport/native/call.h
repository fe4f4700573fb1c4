// One call, and how its wait and its end are seen. Nothing here touches Python.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>

#include "marks.h"
#include "queue.h"

// Their headers would double the time of the build.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}
namespace c10d {
C10_EXPORT void unregister_work(const c10::intrusive_ptr<Work>& work);
C10_EXPORT bool allow_inflight_collective_as_graph_input();
}  // namespace c10d

namespace collexport {

// It refers to no tensor and no Work.
struct Call {
  std::shared_ptr<Queue> queue;
  int64_t flags, number, operation, group, description, nbytes, peer, tag, sequence;
  Marks* marks;  // if it is timed on a device
  std::atomic<bool> is_open{true};

  void record(int64_t phase, int64_t more_flags = 0, std::optional<int64_t> stream = {}) const {
    const int64_t time_ns = now_ns();
    if (stream) more_flags |= marks->record(*stream) << LEAD_SHIFT;
    queue->put({phase, time_ns, flags | more_flags,
                torch::autograd::get_current_graph_task_id(), number, operation, group, description, nbytes,
                peer, tag, sequence});
  }

  void end(int64_t more_flags = 0, std::optional<int64_t> stream = {}) {
    if (is_open.exchange(false)) record(PHASE_END, more_flags, stream);
  }

  std::optional<int64_t> current_stream() const {
    return marks ? std::optional(marks->current_stream()) : std::nullopt;
  }
};

// Stands in for the backend's Work, since only `wait()` ends a send, a receive or a reduce-scatter on gloo.
// It lasts as long as the caller holds it, as that one would.
// The build refuses a torch whose Work has a virtual method that is not passed on here.
class WatchedWork final : public c10d::Work {
 public:
  WatchedWork(c10::intrusive_ptr<c10d::Work> work, std::shared_ptr<Call> call, bool ends_by_itself)
      : Work(-1, work->retrieveOpType()),
        work_(std::move(work)),
        call_(std::move(call)),
        ends_by_itself_(ends_by_itself) {}

  ~WatchedWork() override {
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

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void abort() override { work_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return work_->getFuture(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return work_->getFutureResult(); }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
#ifdef WORK_HAS_blockCurrentStream
  void blockCurrentStream() override { work_->blockCurrentStream(); }
#endif
#ifdef WORK_HAS_getTimeout
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif

 private:
  // The backend's Work does this for itself, but it is we who were registered.
  void leave_registry() {
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    }
  }

  const c10::intrusive_ptr<c10d::Work> work_;
  const std::shared_ptr<Call> call_;
  const bool ends_by_itself_;
  std::atomic<bool> was_waited_for_{false};
};

}  // namespace collexport
