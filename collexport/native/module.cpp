// What collexport/probe/capture/native_kernel.py calls. Names in capitals are defined by compiler.py.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pthread.h>

#include "kernel.h"

namespace collexport {
namespace {

namespace py = pybind11;

// Nothing is ever unregistered or destroyed: another thread may be inside it, also at exit.
template <typename T>
T& for_good(T value) {
  return *new T(std::move(value));
}

c10::OperatorHandle twin(const c10::FunctionSchema& schema, const std::string& space, bool returns) {
  const std::string name = space + schema.name().substr(schema.name().find("::"));
  auto& dispatcher = c10::Dispatcher::singleton();
  auto results = returns ? schema.returns() : std::vector<c10::Argument>();
  for_good(dispatcher.registerDef({name, schema.overload_name(), schema.arguments(), results}, "collexport"));
  return dispatcher.findSchemaOrThrow(name.c_str(), schema.overload_name().c_str());
}

void install(const std::string& name, const std::string& overload, size_t group, size_t payload,
             std::optional<size_t> reduce_op, bool has_free_shapes) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  auto kernel = std::make_unique<Kernel>(Layout{group, payload, reduce_op, has_free_shapes},
                                         twin(op.schema(), "collexport_plan", false),
                                         twin(op.schema(), "collexport_python", true));
  for_good(dispatcher.registerImpl(op.operator_name(), Kernel::kKey,
                                   c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt,
                                   nullptr, "collexport"));
}

// A call may outlive its ring's Python object, on a thread without the GIL. So the memory is let go here.
std::shared_ptr<Queue> open_queue(const py::buffer& memory, int64_t records_at, int64_t capacity) {
  static auto& held = for_good(std::vector<std::pair<std::shared_ptr<Queue>, py::buffer_info>>());
  std::erase_if(held, [](const auto& entry) { return entry.first.use_count() == 1; });
  auto view = memory.request(true);
  auto queue = std::make_shared<Queue>(view.ptr, records_at, capacity);
  held.emplace_back(queue, std::move(view));
  return queue;
}

// The driver may block. No destructor takes the GIL back: at exit that ends the thread, and would abort there.
template <typename Method, typename... Arguments>
auto without_gil(Method method, Marks& marks, const Arguments&... arguments) {
  std::invoke_result_t<Method, Marks&, const Arguments&...> result{};
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    result = (marks.*method)(arguments...);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
  return result;
}

}  // namespace

PYBIND11_MODULE(collexport_native, module) {
  pthread_atfork(nullptr, nullptr, [] { forks++; });
  py::class_<Count, std::shared_ptr<Count>>(module, "Count", py::module_local())
      .def(py::init([] { return std::make_shared<Count>(0); }))
      .def("__next__", [](Count& count) { return count++; });
  py::class_<Queue, std::shared_ptr<Queue>>(module, "Queue", py::module_local())
      .def(py::init(&open_queue))
      .def("put", [](Queue& queue, const py::args& fields) { queue.put(fields.cast<Record>()); });

  py::class_<Marks, std::unique_ptr<Marks, py::nodelete>>(module, "Marks", py::module_local())
      .def(py::init<int, int64_t, bool, const Runtime::Addresses&>())
      .def_readonly_static("poll_ns", &Marks::kPollNs)
      .def_property_readonly("error", [](Marks& marks) { return marks.error.load(); })
      .def_property_readonly("has_seen_capture", [](Marks& marks) { return marks.has_seen_capture.load(); })
      .def_property_readonly("polled_ns", [](Marks& marks) { return marks.polled_ns.load(); })
      .def("take", [](Marks& marks) { return without_gil(&Marks::take, marks); })
      .def("record", [](Marks& marks, Handle stream) { return without_gil(&Marks::record, marks, stream); })
      .def("is_capturing", [](Marks& marks, Handle stream) { return without_gil(&Marks::is_capturing, marks, stream); })
      .def("elapsed", [](Marks& marks, int64_t previous, const std::vector<int64_t>& which, bool in_order) {
        return without_gil(&Marks::elapsed, marks, previous, which, in_order);
      })
      .def("poll", [](Marks& marks) { without_gil(&Marks::poll, marks); })
      .def("stop_polling", &Marks::stop_polling)
      .def("polled", &Marks::polled)
      .def("event", &Marks::event)
      .def("release", &Marks::release);
  py::class_<Listener>(module, "Listener", py::module_local())
      .def(py::init<const Marks&>())
      .def("begin", &Listener::begin)
      .def("end", &Listener::end);

  module.def("install", &install);
  module.def("switch", [](bool on) { is_on = on; });
  module.def("forget", [](const py::args&) { epoch++; });
  module.def("expire", [](int64_t description) { expired_description = description; });
  module.def("answer", [](std::shared_ptr<Count> sequence, std::shared_ptr<Count> all_messages,
                          std::shared_ptr<Queue> queue, int64_t flags, int64_t operation, int64_t group,
                          int64_t description, int64_t nbytes, int64_t peer, int64_t tag) {
    answer = {sequence, all_messages, queue, flags, operation, group, description, nbytes, peer, tag, false};
  });
  module.def("answer_on_device", [](Marks& marks, std::optional<Handle> own, Handle main) {
    std::tie(answer.marks, answer.own_stream, answer.main_stream) = std::tuple(&marks, own, main);
  });
}

}  // namespace collexport
