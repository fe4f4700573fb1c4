// The dispatcher kernel. It asks Python for a plan at the first call of each kind, and caches the answer.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <unordered_map>

#include "tracked_call.h"

extern "C" uint64_t collexport_stack_hash(void);

namespace collexport {

using Count = std::atomic<int64_t>;

// What all calls of one kind share, as in capture/state.py. With no `sequence`, the Python kernel takes them.
struct Plan {
  std::shared_ptr<Count> sequence, all_messages;
  std::shared_ptr<RingWriter> writer;  // if null, the calls are only counted
  int64_t flags, operation, group, description, nbytes, peer, tag;
  bool lacks_future;
  // These are set for calls that are timed on a device, as in device/calls.py.
  EventPool* pool = nullptr;
  std::optional<Handle> backend_stream, main_stream;
};

inline std::atomic<bool> is_on{false};
inline std::atomic<int64_t> epoch{0};                 // a plan is valid for one epoch,
inline std::atomic<int64_t> expired_description{-1};  // and until Python has evicted its metadata
inline thread_local Plan answer;                      // Python's planner writes its result here

// Where an operator's arguments are, as in capture/call_metadata.py.
struct OperatorLayout {
  size_t group, payload;
  std::optional<size_t> reduce_op;
  bool has_free_shapes;
};

class DispatcherKernel final : public c10::OperatorKernel {
 public:
  static constexpr auto kKey = c10::DispatchKey::BackendSelect;

  // Both handles are operators that take the same arguments as this one, and are implemented in Python.
  DispatcherKernel(OperatorLayout layout, c10::OperatorHandle planner, c10::OperatorHandle in_python)
      : layout_(layout), planner_(planner), in_python_(in_python) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
    // Capture is off while the interpreter shuts down, since Python's frames and kernels are unusable then.
    if (!is_on) return op.redispatchBoxed(below, stack);

    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const uint64_t key = key_of(keys, arguments);
    const Plan& plan = plan_for(key, keys, arguments);
    if (!plan.sequence) {
      return in_python_.hasKernelForDispatchKey(kKey) ? in_python_.redispatchBoxed(keys, stack)
                                                      : op.redispatchBoxed(below, stack);
    }
    const int64_t sequence = (*plan.sequence)++;
    if (plan.all_messages) ++*plan.all_messages;
    if (!plan.writer) return op.redispatchBoxed(below, stack);

    static Count numbers{int64_t{1} << 48};  // far above the Python kernel's call numbers
    const int64_t nbytes = plan.nbytes >= 0 ? plan.nbytes : size_in_bytes(arguments[layout_.payload]);
    std::shared_ptr<TrackedCall> call(
        new TrackedCall{plan.writer, plan.flags, numbers++, plan.operation, plan.group, plan.description,
                        nbytes, plan.peer, plan.tag, sequence, plan.pool});
    // A call inside this one may discard the plan.
    const bool lacks_future = plan.lacks_future;
    const auto stream = call->current_stream();
    const auto backend_stream = plan.backend_stream, main_stream = plan.main_stream;
    if (stream && plan.pool->is_capturing(*stream)) return op.redispatchBoxed(below, stack);
    if (stream != main_stream && call->flags & FLAG_BLOCKING) {
      call->flags ^= FLAG_BLOCKING | FLAG_SIDE_STREAM;
    }
    const bool returns_work = !op.schema().returns().empty();
    call->record(PHASE_START, 0, stream);
    try {
      op.redispatchBoxed(below, stack);
    } catch (...) {
      call->end(FLAG_FAILED | (returns_work ? FLAG_REJECTED : 0));
      throw;
    }
    if (stream) return track_on_device(std::move(call), *stack, *stream, backend_stream, main_stream);
    // On an accelerator, a callback on the Work changes when tensors are freed.
    if (!returns_work || call->flags & FLAG_UNTIMED || !stack->back().isObject()) return call->end();
    track_work(key, std::move(call), *stack->back().toObject(), lacks_future);
  }

 private:
  // Each thread has its own cache, so that there is nothing to lock.
  static std::unordered_map<uint64_t, Plan>& plans() {
    thread_local std::unordered_map<uint64_t, Plan> own;
    return own;
  }

  const Plan& plan_for(uint64_t key, c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) const {
    thread_local int64_t cached_epoch = -1;
    auto& known = plans();
    if (const int64_t now = epoch; cached_epoch != now || known.size() > MAX_DESCRIPTIONS) {
      known.clear();
      cached_epoch = now;
    }
    const auto found = known.find(key);
    if (found != known.end() && (!found->second.writer || found->second.description > expired_description)) {
      return found->second;
    }
    answer = {};
    if (planner_.hasKernelForDispatchKey(kKey)) {
      c10::Stack copy = arguments.vec();
      planner_.redispatchBoxed(keys, &copy);
    }
    return known[key] = std::exchange(answer, {});
  }

  static void track_work(uint64_t key, std::shared_ptr<TrackedCall> call, c10::ivalue::Object& box,
                         bool lacks_future) {
    auto work = c10::static_intrusive_pointer_cast<c10d::Work>(box.getSlot(0).toCapsule());
    if (!work) return call->end();
    c10::intrusive_ptr<c10::ivalue::Future> future;
    if (!(call->flags & FLAG_BLOCKING) && call->operation != OPERATION_SEND && !lacks_future) {
      try {
        future = work->getFuture();
      } catch (const c10::Error&) {
        if (const auto plan = plans().find(key); plan != plans().end()) plan->second.lacks_future = true;
      }
    }
    if (future) {
      future->addCallback([call](c10::ivalue::Future& done) { call->end(done.hasError() ? FLAG_FAILED : 0); });
    }
    box.setSlot(0, c10::IValue::make_capsule(
                       c10::make_intrusive<TrackedWork>(std::move(work), std::move(call), bool(future))));
  }

  // A synchronous call has run on the caller's stream, although nccl2 returns a Work for it too.
  static void track_on_device(std::shared_ptr<TrackedCall> call, c10::Stack& stack, Handle stream,
                              std::optional<Handle> backend_stream, std::optional<Handle> main_stream) {
    if (call->flags & (FLAG_BLOCKING | FLAG_SIDE_STREAM)) {
      call->end(0, stream);
      if (call->flags & FLAG_SIDE_STREAM) call->record(PHASE_WAIT, 0, main_stream);
      return;
    }
    const auto box = !stack.empty() && stack.back().isObject() ? stack.back().toObject() : nullptr;
    auto work = box ? c10::static_intrusive_pointer_cast<c10d::Work>(box->getSlot(0).toCapsule()) : nullptr;
    if (!work || !backend_stream) return call->end(FLAG_UNTIMED);
    call->end(0, backend_stream);
    box->setSlot(0, c10::IValue::make_capsule(c10::make_intrusive<TrackedWork>(std::move(work), call, true)));
  }

  struct Hash {
    uint64_t value = 0;
    void add(uint64_t word) {
      value = (value ^ word) * 0x9e3779b97f4a7c15;
      value ^= value >> 29;
    }
  };

  // Hashes all that a plan depends on. Sizes that may differ from call to call are left out.
  uint64_t key_of(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments) const {
    Hash hash, sizes;
    bool is_free = layout_.has_free_shapes;
    hash.add(reinterpret_cast<uint64_t>(this));
    hash.add(keys.raw_repr());
    hash.add(collexport_stack_hash());
    hash.add(reinterpret_cast<uint64_t>(unboxed(arguments[layout_.group])));
    if (layout_.reduce_op) hash.add(static_cast<c10d::ReduceOp*>(unboxed(arguments[*layout_.reduce_op]))->op_);
    for (const auto& argument : arguments) add(argument, hash, sizes, is_free);
    if (!is_free) hash.add(sizes.value);
    return hash.value;
  }

  static void add(const c10::IValue& value, Hash& hash, Hash& sizes, bool& is_free) {
    if (value.isTensor()) {
      const auto& tensor = value.toTensor();
      if (!tensor.defined()) return;
      hash.add(tensor.key_set().raw_repr());
      hash.add(tensor.get_device());
      hash.add(static_cast<uint64_t>(tensor.scalar_type()));
      if (tensor.is_nested() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return;
      sizes.add(~tensor.dim());
      for (const int64_t size : tensor.sizes()) sizes.add(size);
    } else if (value.isList()) {
      const auto items = value.toListRef();
      hash.add(~items.size());
      if (!items.empty() && items[0].isInt()) {  // the splits of an all-to-all
        is_free = true;
        return;
      }
      for (const auto& item : items) add(item, hash, sizes, is_free);
    } else if (value.isInt()) {
      hash.add(value.toInt());
    } else if (value.isBool()) {
      hash.add(value.toBool());
    }
  }

  static torch::CustomClassHolder* unboxed(const c10::IValue& value) {
    return value.toObjectRef().getSlot(0).toCapsule().get();
  }

  static int64_t size_in_bytes(const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor().nbytes();
    int64_t total = 0;
    for (const auto& item : value.toListRef()) total += size_in_bytes(item);
    return total;
  }

  const OperatorLayout layout_;
  const c10::OperatorHandle planner_, in_python_;
};

}  // namespace collexport
