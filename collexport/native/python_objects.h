// Lets code that runs without the GIL refer to Python's objects, and lets Python call code that may block.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <vector>

namespace collexport {

namespace py = pybind11;

// Any thread may copy and drop it. Only one with the GIL may use the object.
using Held = std::shared_ptr<py::object>;

inline auto& held_objects = *new std::vector<Held>;

// Freeing an object can run Python code, and with it another thread. So the list is in order before that.
inline void release_unused() {
  std::vector<Held> unused;
  for (Held& held : std::exchange(held_objects, {})) {
    (held.use_count() == 1 ? unused : held_objects).push_back(std::move(held));
  }
}

inline Held hold(py::object object) {
  if (held_objects.size() == held_objects.capacity()) release_unused();
  return held_objects.emplace_back(std::make_shared<py::object>(std::move(object)));
}

// A writable buffer, which Python can neither close nor resize for as long as this exists.
class Memory {
 public:
  explicit Memory(py::handle buffer) : view_(hold(py::memoryview(py::reinterpret_borrow<py::object>(buffer)))) {}

  template <typename T>
  T* at(int64_t offset = 0) const {
    return reinterpret_cast<T*>(begin_ + offset);
  }

 private:
  const Held view_;
  char* const begin_ = static_cast<char*>(PyMemoryView_GET_BUFFER(view_->ptr())->buf);
};

template <typename T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

// No destructor takes the GIL back: at exit that ends the thread, and would abort there.
inline void without_gil(const std::function<void()>& function) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    function();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

template <typename Function>
auto result_without_gil(Function function) {
  std::invoke_result_t<Function> result{};
  without_gil([&] { result = function(); });
  return result;
}

}  // namespace collexport
