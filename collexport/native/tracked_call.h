// Records the start, the wait and the end of one c10d call. Nothing here needs the GIL.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>

#include "plan.h"

// These are declared here because their headers would double the time of the build.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}
namespace c10d {
C10_EXPORT void unregister_work(const c10::intrusive_ptr<Work>& work);
C10_EXPORT bool allow_inflight_collective_as_graph_input();
}  // namespace c10d

namespace collexport {

inline int64_t backward_pass() { return torch::autograd::get_current_graph_task_id(); }

// It refers to no tensor and no Work, so it keeps none of the job's memory alive.
class TrackedCall {
 public:
  const std::shared_ptr<Plan> plan;
  const std::optional<Handle> stream;  // the caller's, if the call is timed on a device
  int64_t flags = plan->flags, description = plan->description, nbytes = 0;

  TrackedCall(std::shared_ptr<Plan> plan, std::optional<Handle> stream, int64_t tag, int64_t sequence)
      : plan(std::move(plan)), stream(stream), tag_(tag), sequence_(sequence) {}

  // With `on`, it records a CUDA event on that stream too.
  int64_t record(int64_t phase, int64_t more_flags = 0, std::optional<Handle> on = {}, bool may_be_captured = true) {
    const int64_t time_ns = now_ns();
    if (on) more_flags |= plan->pool->record(*on, may_be_captured) << LEAD_SHIFT;
    if (plan->ring) {
      plan->ring->put({phase, time_ns, flags | more_flags, backward_pass(), number_, plan->operation, plan->group,
                       description, nbytes, plan->channel[1], tag_, sequence_});
    }
    return time_ns;
  }

  void tell_of_start(CallStart start) {
    started_ = std::make_shared<const CallStart>(std::move(start));
    if (plan->start_hooks) plan->start_hooks->put({started_, false, started_->time_ns, {}, {}, started_->gc_counts});
  }

  void end(int64_t more_flags = 0, std::optional<Handle> on = {}, bool may_be_captured = true,
           const std::optional<std::string>& error = {}) {
    if (!is_open_.exchange(false)) return;
    if (plan->end_hooks && plan->pool) {
      more_flags |= FLAG_HOOKED;
      plan->pool->call_at_end(number_, [hooks = plan->end_hooks, start = started_, error](auto time, auto duration) {
        time ? hooks->put({start, true, *time, duration, error}) : void(hooks->dropped++);
      });
    }
    const int64_t time_ns = record(PHASE_END, more_flags, on, may_be_captured);
    if (plan->end_hooks && !plan->pool) {
      const bool is_timed = !((flags | more_flags) & FLAG_UNTIMED);
      const auto duration_ns = is_timed ? std::optional(time_ns - started_->time_ns) : std::nullopt;
      plan->end_hooks->put({started_, true, time_ns, duration_ns, error});
    }
  }

  void fail(int64_t more_flags, const std::exception_ptr& error) {
    end(FLAG_FAILED | more_flags, {}, false, text_of(error));
  }

  std::optional<Handle> current_stream() const {
    return plan->pool ? std::optional(plan->pool->current_stream()) : std::nullopt;
  }

 private:
  // This is how torch would show it in Python, but for the subclass.
  static std::string text_of(const std::exception_ptr& error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const c10::Error& known) {
      return std::string("RuntimeError: ") + known.what_without_backtrace();
    } catch (const std::exception& known) {
      return std::string("RuntimeError: ") + known.what();
    } catch (...) {
    }
    return "RuntimeError";
  }

  static inline Count numbers{int64_t{1} << 48};  // far above the Python kernel's call numbers
  const int64_t number_ = numbers++, tag_, sequence_;
  std::atomic<bool> is_open_{true};
  std::shared_ptr<const CallStart> started_;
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

// Stands in for the backend's Work, since only `wait()` shows when the caller waits, and when a message ends.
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
      call_->fail(0, std::current_exception());
      throw;
    }
    if (!(ends_by_itself_ && call_->stream)) call_->end(0, call_->current_stream());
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
