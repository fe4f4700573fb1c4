// The dispatcher kernel. It asks Python for a plan at the first call of each kind, and caches the answer.
#pragma once

#include <unordered_map>

#include "arguments.h"
#include "dispatch_table.h"
#include "tracked_call.h"

extern "C" uint64_t collexport_stack_hash(void);

namespace collexport {

inline std::atomic<bool> is_on{false};
inline Word epoch{0};                 // a plan is valid for one epoch,
inline Word expired_description{-1};  // and until Python has evicted its metadata
// Python wants to see the next call on the device, and the next one in a backward pass.
inline std::atomic<bool> wants_call{false}, wants_backward_call{false};

// Each thread has its own, so that there is nothing to lock.
struct ThreadState {
  int64_t epoch = -1;
  std::unordered_map<uint64_t, std::shared_ptr<Plan>> plans;  // null for calls that the Python kernel takes
  std::shared_ptr<Plan> answer;                               // Python's planner puts its result here
  std::map<const void*, std::deque<std::shared_ptr<TrackedCall>>> batches;  // by the group that is coalescing
};
inline thread_local ThreadState thread_state;

class DispatcherKernel final : public FrontKernel {
 public:
  // The planner is an operator that takes the same arguments as this one, and is implemented in Python.
  DispatcherKernel(OperatorLayout layout, c10::OperatorHandle planner) : layout_(layout), planner_(planner) {}

  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) override {
    // Capture is off while the interpreter shuts down, since Python's frames and kernels are unusable then.
    if (!is_on) return call_below(op, keys, stack);
    ThreadState& thread = thread_state;
    const Arguments arguments(layout_, *stack);
    const auto batch = thread.batches.find(arguments.group());
    const bool is_batched = batch != thread.batches.end();
    auto plan = plan_for(thread, keys, arguments, is_batched);
    if (!plan) return call_python(op, keys, stack);

    const auto stream = plan->pool ? std::optional(plan->pool->current_stream()) : std::nullopt;
    auto call = begin(std::move(plan), arguments, stream);
    if (!call) return call_below(op, keys, stack);
    try {
      call_below(op, keys, stack);
    } catch (...) {
      call->fail(layout_.returns_work ? FLAG_REJECTED : 0, std::current_exception());
      throw;
    }
    if (call->plan->is_batched) {
      auto& calls = batch->second;
      calls.push_back(std::move(call));
      // An exception may have left the batch open.
      if (calls.size() > size_t(calls[0]->plan->pool->size)) calls[0]->end(FLAG_UNTIMED), calls.pop_front();
    } else if (stream) {
      track_on_device(std::move(call), *stack);
    } else if (!layout_.returns_work || call->flags & FLAG_UNTIMED) {
      call->end();  // on an accelerator, a callback on the Work changes when tensors are freed
    } else {
      track_on_host(std::move(call), *stack);
    }
  }

 private:
  std::shared_ptr<Plan> plan_for(ThreadState& thread, c10::DispatchKeySet keys, const Arguments& arguments,
                                 bool is_batched) const {
    Hash key;
    key.add(reinterpret_cast<uint64_t>(this) + is_batched);
    key.add(keys.raw_repr());
    key.add(collexport_stack_hash());
    arguments.add_to(key);
    if (const int64_t now = epoch; thread.epoch != now || thread.plans.size() > MAX_DESCRIPTIONS) {
      thread.plans.clear();
      thread.epoch = now;
    }
    const auto found = thread.plans.find(key.value);
    if (found != thread.plans.end() && (!found->second || is_current(*found->second))) {
      return found->second;
    }
    thread.answer = nullptr;  // a signal's exception may have left one there
    if (planner_.hasKernelForDispatchKey(kKey)) {
      c10::Stack copy = arguments.copy();
      planner_.redispatchBoxed(keys, &copy);
    }
    auto plan = std::exchange(thread.answer, nullptr);
    // The batch may have begun before this kernel was there, or on another thread.
    if (plan && plan->pool && plan->is_batched != is_batched) return nullptr;
    if (plan && plan->shapes) plan->own_shapes = arguments.shapes_hash();
    return thread.plans[key.value] = plan;
  }

  static bool is_current(const Plan& plan) {
    if (plan.description <= expired_description) return false;
    if (plan.pool) {
      if (wants_call && wants_call.exchange(false)) return false;
      if (wants_backward_call && backward_pass() != NO_BACKWARD && wants_backward_call.exchange(false)) return false;
    }
    return true;
  }

  // Returns null for a call that is only counted.
  static std::shared_ptr<TrackedCall> begin(std::shared_ptr<Plan> shared, const Arguments& arguments,
                                            std::optional<Handle> stream) {
    const Plan& plan = *shared;
    const int64_t tag = plan.has_tags ? arguments.tag() : 0;
    const int64_t sequence = tag ? plan.numbers->take({plan.operation, plan.channel[1], tag}, 1) : plan.sequence++;
    const int64_t number_for_hooks = &plan.all_messages == &plan.sequence ? sequence : plan.all_messages++;
    const bool is_hooked = plan.start_hooks || plan.end_hooks;
    // A capture that has come this far is not torch's, so its replays are not seen.
    if (!(plan.ring || is_hooked) || (stream && plan.pool->is_capturing(*stream))) return nullptr;

    auto call = std::make_shared<TrackedCall>(std::move(shared), stream, tag, sequence);
    if (plan.operation != OPERATION_BARRIER) call->nbytes = arguments.size_in_bytes();
    std::optional<std::string> shapes_for_hooks;
    if (const uint64_t shapes = plan.shapes ? arguments.shapes_hash() : 0; shapes != plan.own_shapes) {
      const int64_t known = plan.shapes->find(shapes);
      call->description |= (known ? known : plan.shapes->add(shapes, arguments.shapes_json())) << SHAPES_SHIFT;
      if (is_hooked) shapes_for_hooks = arguments.shapes_json();
    }
    if (stream != plan.main_stream && call->flags & FLAG_BLOCKING) call->flags ^= FLAG_BLOCKING | FLAG_SIDE_STREAM;
    const int64_t time_ns = call->record(PHASE_START, 0, stream, false);
    if (is_hooked) call->tell_of_start({plan.in_python, std::move(shapes_for_hooks), number_for_hooks, time_ns});
    return call;
  }

  static c10d::Work* work_in(c10::Stack& stack) {
    return stack.empty() || !stack.back().isObject() ? nullptr : static_cast<c10d::Work*>(unboxed(stack.back()));
  }

  static void wrap_work(c10::Stack& stack, std::shared_ptr<TrackedCall> call, bool ends_by_itself) {
    auto work = c10::intrusive_ptr<c10d::Work>::reclaim_copy(work_in(stack));
    auto tracked = c10::make_intrusive<TrackedWork>(std::move(work), std::move(call), ends_by_itself);
    stack.back().toObject()->setSlot(0, c10::IValue::make_capsule(std::move(tracked)));
  }

  static void track_on_host(std::shared_ptr<TrackedCall> call, c10::Stack& stack) {
    c10d::Work* work = work_in(stack);
    if (!work) return call->end();
    c10::intrusive_ptr<c10::ivalue::Future> future;
    if (Plan& plan = *call->plan; !(call->flags & FLAG_BLOCKING) && plan.operation != OPERATION_SEND) {
      try {
        if (!plan.lacks_future) future = work->getFuture();
      } catch (const c10::Error&) {
        plan.lacks_future = true;
      }
    }
    if (future) {
      future->addCallback(
          [call](c10::ivalue::Future& done) { done.hasError() ? call->fail(0, done.exception_ptr()) : call->end(); });
    }
    wrap_work(stack, std::move(call), bool(future));
  }

  // A synchronous call has run on the caller's stream, although nccl2 returns a Work for it too.
  static void track_on_device(std::shared_ptr<TrackedCall> call, c10::Stack& stack) {
    const Plan& plan = *call->plan;
    if (call->flags & (FLAG_BLOCKING | FLAG_SIDE_STREAM)) {
      call->end(0, call->stream, false);
      if (call->flags & FLAG_SIDE_STREAM) call->record(PHASE_WAIT, 0, plan.main_stream);
      return;
    }
    if (!work_in(stack)) return call->end(FLAG_UNTIMED);  // C++ is coalescing it, out of our sight
    if (plan.backend_stream) call->end(0, plan.backend_stream, false);
    wrap_work(stack, std::move(call), bool(plan.backend_stream));
  }

  const OperatorLayout layout_;
  const c10::OperatorHandle planner_;
};

}  // namespace collexport
