// What tests/device/jobs/sim_device.py loads.
#include <pybind11/pybind11.h>

#include "backend.h"
#include "tensors.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace sim {

namespace py = pybind11;
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
std::atomic<int> gates, opened;

PYBIND11_MODULE(sim_native, module) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  module.def("backend", [](const std::string& file, int rank, int size) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Backend>(file, rank, size);
  });
  module.def("work", [](double seconds) {
    Stream::of(current_stream()).put([seconds](int64_t& clock_ns) { clock_ns += seconds * 1e9; });
  });
  module.def("shut", [] {
    Stream::of(current_stream()).put([gate = ++gates](int64_t& clock_ns) {
      while (opened < gate) usleep(500);
      clock_ns = now_ns();
    });
  });
  module.def("open", [] { opened++; });
  module.def("set_transfer", [](double seconds) { transfer_ns = seconds * 1e9; });
  module.def("capture", [](bool is_on) { Stream::of(current_stream()).is_capturing = is_on; });
  module.def("skip", [](double seconds) { books.skipped_ns += seconds * 1e9; });
  module.def("fail_to_record", [] { books.fails_to_record = 1; });
  module.def("fail_to_read", [] { books.fails_to_read = 1; });
  module.def("books", [] {
    py::dict counts;
    counts["synchronisations"] = books.synchronisations.load();
    counts["events"] = books.events.load();
    counts["timing_records"] = books.timing_records.load();
    counts["streams_on_tensors"] = books.streams_on_tensors.load();
    counts["works"] = books.works.load();
    counts["contexts"] = books.contexts.load();
    return counts;
  });
}

}  // namespace sim
