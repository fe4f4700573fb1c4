// Puts a C++ kernel in front of a Python one, while other threads may be calling the operator.
//
// Registering a kernel would overwrite a functor and a function pointer, and a thread that read one old and
// one new would crash. So only the function pointer is exchanged, in one atomic store, for a function that
// ignores the functor. If torch ever recomputes the entry, the Python kernel takes all calls again.
// This needs -fno-access-control.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace collexport {

class FrontKernel {
 public:
  virtual void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) = 0;

  // The kernel is never removed or destroyed: another thread may be inside it, also at exit.
  void install(const c10::OperatorHandle& op) {
    static constexpr auto functions = []<size_t... I>(std::index_sequence<I...>) {
      return std::array{&enter<I>...};
    }(std::make_index_sequence<kMaxKernels>());
    c10::KernelFunction& entry = op.operatorDef_->op.dispatchTable_[c10::getDispatchTableIndexForDispatchKey(kKey)];
    in_python_ = entry.boxed_kernel_func_;
    kernels.at(count) = this;
    __atomic_store_n(&entry.boxed_kernel_func_.boxed_kernel_func_, functions[count++], __ATOMIC_SEQ_CST);
  }

 protected:
  static constexpr auto kKey = c10::DispatchKey::BackendSelect;

  static void call_below(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  }

  void call_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    in_python_.callBoxed(op, keys, stack);
  }

 private:
  static constexpr size_t kMaxKernels = 64;
  static inline std::array<FrontKernel*, kMaxKernels> kernels;
  static inline size_t count = 0;

  template <size_t I>
  static void enter(c10::OperatorKernel*, const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    kernels[I]->call(op, keys, stack);
  }

  c10::BoxedKernel in_python_;
};

}  // namespace collexport
