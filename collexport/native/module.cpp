// The Python bindings, for probe/capture/native_kernel.py. compiler.py defines the names in capitals.
#include <pthread.h>

#include "dispatcher_kernel.h"
#include "event_reader.h"
#include "python_waits.h"

// Optimising the bindings would add a quarter to the time of the build.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O0")
#endif

namespace collexport {
namespace {

template <typename T>
using Class = py::class_<T, std::shared_ptr<T>>;

// Nothing is ever unregistered or destroyed: another thread may be inside it, also at exit.
void install(const std::string& name, const std::string& overload, py::handle layout) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(("c10d::" + name).c_str(), overload.c_str());
  const auto planner = dispatcher.findSchemaOrThrow(("collexport_plan::" + name).c_str(), overload.c_str());
  const auto position = [&](const char* name) { return field<std::optional<size_t>>(layout, name); };
  (new DispatcherKernel({op.schema().arguments().size(), *position("group"), *position("payload"), *position("shaped"),
                         position("reduce_op"), position("tag"), field<bool>(layout, "returns_work")},
                        planner))
      ->install(op);
}

void define_planner(const std::string& name, const std::string& overload) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(("c10d::" + name).c_str(), overload.c_str());
  new auto(dispatcher.registerDef({"collexport_plan::" + name, overload, op.schema().arguments(), {}}, "collexport"));
}

py::object in_python(const Reading& reading) {
  return py::make_tuple(reading.events, reading.own_calls, reading.other_calls, reading.ends);
}

// Returns None if there is no event in time.
py::object next_event(HookQueue& queue, double seconds) {
  const auto event = result_without_gil([&] { return queue.get(seconds); });
  if (!event || event->from_python) return event ? py::make_tuple(*event->from_python) : py::object(py::none());
  const CallStart& call = *event->call;
  const auto error = event->error ? py::bytes(*event->error) : py::object(py::none());
  return py::make_tuple(*call.plan, call.shapes, call.sequence_number, call.time_ns, call.gc_counts, event->is_end,
                        event->time_ns, event->gc_counts, event->duration_ns, error);
}

void bind_capture(py::module_& module) {
  Class<Ring>(module, "Ring", py::module_local())
      .def(py::init([](py::handle memory, int64_t capacity) {
        release_unused();  // such as the memory of an earlier ring
        return std::make_shared<Ring>(memory, capacity);
      }))
      .def("put", [](Ring& ring, const py::args& fields) { ring.put(fields.cast<Record>()); });
  Class<SequenceNumbers>(module, "SequenceNumbers", py::module_local())
      .def(py::init())
      .def("take", &SequenceNumbers::take);
  Class<ShapeTable>(module, "ShapeTable", py::module_local())
      .def(py::init<py::handle>())
      .def("lookup", &ShapeTable::lookup);
  Class<HookQueue>(module, "HookQueue", py::module_local())
      .def(py::init<size_t>())
      .def("put", [](HookQueue& queue, py::object item) { queue.put({.from_python = hold(item)}); })
      .def("get", &next_event)
      .def("size", &HookQueue::size)
      .def("dropped", [](HookQueue& queue) { return queue.dropped.load(); });

  module.def("define_planner", &define_planner);
  module.def("install", &install);
  module.def("set_enabled", [](bool on) { is_on = on; });
  module.def("clear_plans", [](const py::args&) { epoch++; });
  module.def("expire", [](int64_t description) { expired_description = description; });
  module.def("answer", [](py::handle plan) { thread_state.answer = std::make_shared<Plan>(plan); });
  module.def("set_collections", [](GcCounts counts) { std::copy(counts.begin(), counts.end(), collections.begin()); });
  module.def("count_collection", [](const std::string& phase, py::dict info) {
    if (phase == "stop") collections.at(info["generation"].cast<size_t>())++;
  });
  module.def("set_tracking_times", [](py::handle times) { tracking_times = (new Memory(times))->at<Word>(); });
  module.def("wait_method", &wait_method);
  module.def("install_wait", [](const std::string& name) {
    (new WaitKernel)->install(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), ""));
  });
}

// The driver may block, so whatever calls it gives up the GIL.
void bind_device(py::module_& module) {
  py::class_<EventPool, std::unique_ptr<EventPool, py::nodelete>>(module, "EventPool", py::module_local())
      .def(py::init<py::handle, const Runtime::Addresses&>())
      .def_property_readonly("error", [](EventPool& pool) { return pool.error.load(); })
      .def_property_readonly("has_seen_capture", [](EventPool& pool) { return pool.has_seen_capture.load(); })
      .def_property_readonly("polled_ns", [](EventPool& pool) { return pool.polled_ns.load(); })
      .def("take", [](EventPool& pool) { return result_without_gil([&] { return pool.take(); }); })
      .def("record", [](EventPool& pool, Handle on) { return result_without_gil([&] { return pool.record(on); }); })
      .def("is_capturing",
           [](EventPool& pool, Handle on) { return result_without_gil([&] { return pool.is_capturing(on); }); })
      .def("poll", [](EventPool& pool) { without_gil([&] { pool.poll(); }); })
      .def("stop_polling", &EventPool::stop_polling)
      .def("handle", &EventPool::handle)
      .def("release", &EventPool::release);
  py::class_<EventReader, std::unique_ptr<EventReader, py::nodelete>>(module, "EventReader", py::module_local())
      .def(py::init<py::handle, EventPool&, std::shared_ptr<Ring>>())
      .def_readonly("dropped", &EventReader::dropped)
      .def_property_readonly("is_idle", &EventReader::is_idle)
      .def_property_readonly("uncertainty_ns", &EventReader::uncertainty_ns)
      .def_property_readonly("behind_since_ns", &EventReader::behind_since_ns)
      .def("read", [](EventReader& reader, Ring* ring, bool has_failed) {
        return in_python(result_without_gil([&] { return reader.read(ring, has_failed); }));
      })
      .def("flush", [](EventReader& reader, Ring* ring) { return in_python(reader.flush(ring)); });
  py::class_<StreamFinder>(module, "StreamFinder", py::module_local())
      .def(py::init<const EventPool&>())
      .def("begin", &StreamFinder::begin)
      .def("end", &StreamFinder::end);
  Class<TrackedCall>(module, "TrackedCall", py::module_local())
      .def("context", [](TrackedCall& call) { return py::make_tuple(*call.plan->in_python, call.stream); })
      .def("record", [](TrackedCall& call, int64_t phase, int64_t flags, std::optional<Handle> on) {
        return result_without_gil([&] { return call.record(phase, flags, on); });
      })
      .def("end", [](TrackedCall& call, int64_t flags, std::optional<Handle> on, std::optional<std::string> error) {
        without_gil([&] { call.end(flags, on, true, error); });
      });

  module.def("show_next_calls", [] { wants_call = wants_backward_call = true; });
  module.def("begin_batch", [](uintptr_t group) {
    for (auto& left : std::exchange(thread_state.batches[reinterpret_cast<void*>(group)], {})) left->end(FLAG_UNTIMED);
  });
  module.def("end_batch", [](uintptr_t group) {
    auto batch = thread_state.batches.extract(reinterpret_cast<void*>(group));
    return batch ? std::move(batch.mapped()) : std::deque<std::shared_ptr<TrackedCall>>();
  });
}

}  // namespace

PYBIND11_MODULE(collexport_native, module) {
  pthread_atfork(nullptr, nullptr, [] { forks++; });
  bind_capture(module);
  bind_device(module);
}

}  // namespace collexport
