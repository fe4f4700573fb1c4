// Just enough of ATen for DDP and FSDP2. Tensors lie in the host's memory, and operators run at once.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "streams.h"

namespace sim {

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* memory = nbytes ? calloc(nbytes, 1) : nullptr;
    return {memory, memory, free, Guard().getDevice()};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { memcpy(to, from, nbytes); }
};
inline Allocator allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return books.contexts >> index & 1; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    auto memory = allocator.allocate(nbytes);
    if (const size_t kept = std::min(nbytes, storage.nbytes())) memcpy(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(nbytes);
  }
};

using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Device = std::optional<at::Device>;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(at::IntArrayRef size, Type type, Layout, Device device, std::optional<bool>,
                        std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, Layout, Device device,
                                std::optional<bool>) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
}

inline const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t nbytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (nbytes > self.storage().nbytes()) Hooks().resizePrivateUse1Bytes(self.storage(), nbytes);
  return self;
}

inline at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor alias = at::empty({0}, tensor.dtype());
  c10::DataPtr memory(tensor.data_ptr(), at::kCPU);
  const size_t nbytes = tensor.storage().nbytes();
  return alias.set_(c10::Storage({}, nbytes, std::move(memory)), 0, tensor.sizes(), tensor.strides());
}

inline at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

inline at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return sim::copy(from, sim::resize(to, from.sizes(), {}), false);
}

inline void fall_back(const c10::OperatorHandle& op, c10::Stack* stack) { at::native::cpu_fallback(op, stack); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace sim
