// Reads the arguments of a c10d call.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace collexport {

// Where an operator's arguments are, as in capture/operator_layout.py.
struct OperatorLayout {
  size_t count, group, payload, shaped;
  std::optional<size_t> reduce_op, tag;
  bool returns_work;
};

struct Hash {
  uint64_t value = 0;
  void add(uint64_t word) {
    value = (value ^ word) * 0x9e3779b97f4a7c15;
    value ^= value >> 29;
  }
};

// Unlike `toCapsule`, this counts no reference. torch stores a null capsule as an undefined tensor.
inline torch::CustomClassHolder* unboxed(const c10::IValue& value) {
  c10::intrusive_ptr_target* target = value.toObjectRef().getSlot(0).payload.u.as_intrusive_ptr;
  return target == c10::UndefinedTensorImpl::singleton() ? nullptr : static_cast<torch::CustomClassHolder*>(target);
}

class Arguments {
 public:
  Arguments(const OperatorLayout& layout, const c10::Stack& stack)
      : layout_(layout), values_(stack.data() + stack.size() - layout.count, layout.count) {}

  c10::Stack copy() const { return values_.vec(); }
  const void* group() const { return unboxed(values_[layout_.group]); }
  int64_t tag() const { return values_[*layout_.tag].toInt(); }

  // Adds all that a plan depends on. Sizes, splits and tags are left out, since they may differ each time.
  void add_to(Hash& hash) const {
    hash.add(reinterpret_cast<uint64_t>(group()));
    if (layout_.reduce_op) hash.add(static_cast<c10d::ReduceOp*>(unboxed(values_[*layout_.reduce_op]))->op_);
    for (size_t i = 0; i < values_.size(); i++) {
      const c10::IValue& value = values_[i];
      if (value.isList()) hash.add(~value.toListRef().size());
      if (value.isInt() && i != layout_.tag) hash.add(value.toInt());
      if (value.isBool()) hash.add(value.toBool());
      each_tensor(value, [&](const at::Tensor& tensor) {
        hash.add(tensor.key_set().raw_repr());
        hash.add(uint64_t(tensor.get_device()) << 16 | uint64_t(tensor.scalar_type()));
      });
    }
  }

  int64_t size_in_bytes() const {
    int64_t total = 0;
    each_tensor(values_[layout_.payload], [&](const at::Tensor& tensor) { total += tensor.nbytes(); });
    return total;
  }

  uint64_t shapes_hash() const {
    Hash hash;
    each_tensor(values_[layout_.shaped], [&](const at::Tensor& tensor) {
      hash.add(~tensor.dim());
      for (const int64_t size : tensor.sizes()) hash.add(size);
    });
    return hash.value;
  }

  std::string shapes_json() const {
    std::string json = "[";
    each_tensor(values_[layout_.shaped], [&](const at::Tensor& tensor) {
      json += json.back() == '[' ? "[" : ",[";
      for (const int64_t size : tensor.sizes()) json.append(json.back() == '[' ? "" : ",") += std::to_string(size);
      json += ']';
    });
    return json += ']';
  }

 private:
  static void each_tensor(const c10::IValue& value, const auto& function) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) function(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) each_tensor(item, function);
    }
  }

  const OperatorLayout& layout_;
  const c10::ArrayRef<c10::IValue> values_;
};

}  // namespace collexport
