// Lets waits bypass Python while they cannot be for a call of the Python kernel. See capture/call.py.
#pragma once

#include "dispatch_table.h"
#include "ring.h"

namespace collexport {

inline const Word* tracking_times;

inline bool python_awaits_calls() { return tracking_times[0] != tracking_times[1]; }

// This is in front of the Python kernel of `wait_tensor`.
class WaitKernel final : public FrontKernel {
  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) override {
    python_awaits_calls() ? call_python(op, keys, stack) : call_below(op, keys, stack);
  }
};

// Returns a `Work.wait` that calls one of the two. pybind11's own dispatch would cost more than it saves.
inline py::object wait_method(py::object plain, py::object timed) {
  static PyObject* waits[2];
  waits[0] = plain.release().ptr(), waits[1] = timed.release().ptr();
  const auto wait = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* names) {
    return PyObject_Vectorcall(waits[python_awaits_calls()], arguments, count, names);
  };
  static PyMethodDef definition{"wait", reinterpret_cast<PyCFunction>(wait), METH_FASTCALL | METH_KEYWORDS};
  const auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, Py_None));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

}  // namespace collexport
