// A stand-in for libnvidia-ml. A GPU's values are the files in $NVML_STAND_IN/UUID, and it is sound without them.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <list>
#include <string>

namespace {

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };
using Gpu = const std::string*;
struct Process { unsigned pid; unsigned long long bytes; unsigned instance, compute_instance; };
struct Event { Gpu gpu; unsigned long long type, data; unsigned instance, compute_instance; };

std::list<std::string> gpus;
std::list<Gpu> registered;

std::string path(Gpu gpu, const char* name) { return std::string(getenv("NVML_STAND_IN")) + "/" + *gpu + "/" + name; }

// A negative value is one that the GPU does not support.
template <typename T>
int read(Gpu gpu, const char* name, long long value, T* result) {
  if (std::ifstream file{path(gpu, name)}) file >> value;
  *result = value;
  return value < 0 ? NOT_SUPPORTED : SUCCESS;
}

}  // namespace

extern "C" {

int nvmlInitWithFlags(unsigned) { return SUCCESS; }
int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu* gpu) { return *gpu = &gpus.emplace_back(uuid), SUCCESS; }
int nvmlDeviceGetUUID(Gpu gpu, char* uuid, unsigned size) { return strncpy(uuid, gpu->c_str(), size), SUCCESS; }
int nvmlDeviceGetClockInfo(Gpu gpu, unsigned, unsigned* value) { return read(gpu, "megahertz", 1980, value); }
int nvmlDeviceGetTemperature(Gpu gpu, unsigned, unsigned* value) { return read(gpu, "celsius", 60, value); }
int nvmlDeviceGetCurrPcieLinkWidth(Gpu gpu, unsigned* value) { return read(gpu, "width", 16, value); }
int nvmlDeviceGetCurrPcieLinkGeneration(Gpu gpu, unsigned* value) { return read(gpu, "generation", 5, value); }
int nvmlDeviceGetCurrentClocksEventReasons(Gpu gpu, unsigned long long* value) { return read(gpu, "reasons", 0, value); }
int nvmlDeviceGetTotalEccErrors(Gpu gpu, unsigned, unsigned, unsigned long long* value) {
  return read(gpu, "memory_errors", 0, value);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned* count, Process* processes) {
  const unsigned room = *count;
  std::ifstream pids{path(gpu, "pids")};
  *count = 0;
  for (unsigned pid; pids >> pid; ++*count) {
    if (*count < room) processes[*count] = {pid};
  }
  return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlEventSetCreate(void** events) { return *events = &registered, SUCCESS; }
int nvmlDeviceRegisterEvents(Gpu gpu, unsigned long long, void*) { return registered.push_back(gpu), SUCCESS; }

int nvmlEventSetWait_v2(void*, Event* event, unsigned milliseconds) {
  for (unsigned waited = 0; waited < milliseconds; waited += 20, usleep(20'000)) {
    for (Gpu gpu : registered) {
      if (read(gpu, "xid", 0, &event->data); event->data) {
        event->gpu = gpu;
        return unlink(path(gpu, "xid").c_str()), SUCCESS;
      }
    }
  }
  return TIMEOUT;
}
}
