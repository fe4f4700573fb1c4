// The Python bindings, for probe/capture/native_kernel.py. compiler.py defines the names in capitals.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pthread.h>

#include "dispatcher_kernel.h"

namespace collexport {
namespace {

namespace py = pybind11;

// Nothing is ever unregistered or destroyed: another thread may be inside it, also at exit.
template <typename T>
T& leak(T value) {
  return *new T(std::move(value));
}

c10::OperatorHandle define_like(const c10::FunctionSchema& schema, const std::string& name_space, bool returns) {
  const std::string name = name_space + schema.name().substr(schema.name().find("::"));
  auto& dispatcher = c10::Dispatcher::singleton();
  auto results = returns ? schema.returns() : std::vector<c10::Argument>();
  leak(dispatcher.registerDef({name, schema.overload_name(), schema.arguments(), results}, "collexport"));
  return dispatcher.findSchemaOrThrow(name.c_str(), schema.overload_name().c_str());
}

void install(const std::string& name, const std::string& overload, size_t group, size_t payload,
             std::optional<size_t> reduce_op, bool has_free_shapes) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  auto kernel = std::make_unique<DispatcherKernel>(OperatorLayout{group, payload, reduce_op, has_free_shapes},
                                                   define_like(op.schema(), "collexport_plan", false),
                                                   define_like(op.schema(), "collexport_python", true));
  leak(dispatcher.registerImpl(op.operator_name(), DispatcherKernel::kKey,
                               c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt,
                               nullptr, "collexport"));
}

// A call may outlive its ring's Python object, on a thread without the GIL. So the memory is released here.
std::shared_ptr<RingWriter> open_writer(const py::buffer& memory, int64_t records_at, int64_t capacity) {
  static auto& held = leak(std::vector<std::pair<std::shared_ptr<RingWriter>, py::buffer_info>>());
  std::erase_if(held, [](const auto& entry) { return entry.first.use_count() == 1; });
  auto view = memory.request(true);
  auto writer = std::make_shared<RingWriter>(view.ptr, records_at, capacity);
  held.emplace_back(writer, std::move(view));
  return writer;
}

// The driver may block. No destructor takes the GIL back: at exit that ends the thread, and would abort there.
template <typename Method, typename... Arguments>
auto without_gil(Method method, EventPool& pool, const Arguments&... arguments) {
  std::invoke_result_t<Method, EventPool&, const Arguments&...> result{};
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    result = (pool.*method)(arguments...);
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
  py::class_<RingWriter, std::shared_ptr<RingWriter>>(module, "RingWriter", py::module_local())
      .def(py::init(&open_writer))
      .def("put", [](RingWriter& writer, const py::args& fields) { writer.put(fields.cast<Record>()); });

  py::class_<EventPool, std::unique_ptr<EventPool, py::nodelete>>(module, "EventPool", py::module_local())
      .def(py::init<int, int64_t, bool, const Runtime::Addresses&>())
      .def_readonly_static("poll_ns", &EventPool::kPollNs)
      .def_property_readonly("error", [](EventPool& pool) { return pool.error.load(); })
      .def_property_readonly("has_seen_capture", [](EventPool& pool) { return pool.has_seen_capture.load(); })
      .def_property_readonly("polled_ns", [](EventPool& pool) { return pool.polled_ns.load(); })
      .def("take", [](EventPool& pool) { return without_gil(&EventPool::take, pool); })
      .def("record", [](EventPool& pool, Handle stream) { return without_gil(&EventPool::record, pool, stream); })
      .def("is_capturing",
           [](EventPool& pool, Handle stream) { return without_gil(&EventPool::is_capturing, pool, stream); })
      .def("elapsed", [](EventPool& pool, int64_t previous, const std::vector<int64_t>& ids, bool in_order) {
        return without_gil(&EventPool::elapsed, pool, previous, ids, in_order);
      })
      .def("poll", [](EventPool& pool) { without_gil(&EventPool::poll, pool); })
      .def("stop_polling", &EventPool::stop_polling)
      .def("polled", &EventPool::polled)
      .def("handle", &EventPool::handle)
      .def("release", &EventPool::release);
  py::class_<StreamFinder>(module, "StreamFinder", py::module_local())
      .def(py::init<const EventPool&>())
      .def("begin", &StreamFinder::begin)
      .def("end", &StreamFinder::end);

  module.def("install", &install);
  module.def("set_enabled", [](bool on) { is_on = on; });
  module.def("clear_plans", [](const py::args&) { epoch++; });
  module.def("expire", [](int64_t description) { expired_description = description; });
  module.def("answer", [](std::shared_ptr<Count> sequence, std::shared_ptr<Count> all_messages,
                          std::shared_ptr<RingWriter> writer, int64_t flags, int64_t operation, int64_t group,
                          int64_t description, int64_t nbytes, int64_t peer, int64_t tag) {
    answer = {sequence, all_messages, writer, flags, operation, group, description, nbytes, peer, tag, false};
  });
  module.def("answer_on_device", [](EventPool& pool, std::optional<Handle> own, Handle main) {
    std::tie(answer.pool, answer.backend_stream, answer.main_stream) = std::tuple(&pool, own, main);
  });
}

}  // namespace collexport
