// Takes the place of the CUDA runtime. Kernels compute nothing; torch.cuda._sleep(n) takes n nanoseconds,
// and torch._assert_async always fails.
#include <cuda.h>

#include "graphs.h"

// The stand-in is also loaded into the job's other programs, which have no Python.
extern "C" [[gnu::weak]] int PyGILState_Check();
extern "C" [[gnu::weak]] void* PyGILState_GetThisThreadState();

using namespace stand_in;

namespace {

// What the tests count, and the faults that they switch on. jobs/controls.py has the same fields.
struct Controls {
  int64_t contexts, events, timing_records, synchronisations, calls_with_gil, event_nodes;
  int64_t is_shut, blocks_our_queries, fails_to_record, fails_to_read;
} controls;

pid_t first_user = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local struct { dim3 grid, block; size_t memory; cudaStream_t stream; } configured;
auto& pinned = *new std::map<const char*, size_t, std::greater<>>;  // host memory, with its size
auto& sleepers() { static auto& all = *new std::set<const void*>; return all; }
auto& assertions() { static auto& all = *new std::set<const void*>; return all; }

Event& of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }
Graph& of(cudaGraph_t handle) { return *reinterpret_cast<Graph*>(handle); }
Node& of(cudaGraphNode_t handle) { return *reinterpret_cast<Node*>(handle); }
Executable& of(cudaGraphExec_t handle) { return *reinterpret_cast<Executable*>(handle); }
using stand_in::of;
using Lock = std::unique_lock<std::mutex>;

// Python has started it, unlike the backend's watchdog, and it is not the job's main one.
bool is_our_thread() { return gettid() != getpid() && PyGILState_GetThisThreadState(); }

// Like the real runtime, it creates a context on the thread's device, and keeps an error for the thread.
cudaError_t on_device(const auto& body) {
  if (!first_user) first_user = getpid();
  if (first_user != getpid()) return cudaErrorInitializationError;  // a fork
  Lock lock(devices.mutex);
  controls.contexts |= 1 << current_device;
  controls.calls_with_gil += PyGILState_Check();
  const cudaError_t error = devices.sticky_error ? devices.sticky_error : body(lock);
  return error ? last_error = error : error;
}
#define ON_DEVICE(...) { return on_device([&, call = __func__](Lock& lock) -> cudaError_t { __VA_ARGS__; return cudaSuccess; }); }
#define QUERY(...) ON_DEVICE( \
  devices.changed.wait(lock, [] { return !(controls.blocks_our_queries && is_our_thread()); }); \
  if (is_restricted()) return spoil_capture(call); __VA_ARGS__)
#define SYNCHRONISE(...) ON_DEVICE(controls.synchronisations++; if (is_restricted()) return spoil_capture(call); __VA_ARGS__)

bool is_reached(const Event& event) { return !event.recording || event.recording->time_ns <= now_ns(); }

void run_for(cudaStream_t stream, int64_t ns) {
  submit(of(stream), [=](Stream& own) { devices.queue(own, [=](int64_t& time_ns) { return time_ns += ns, true; }); });
}

void fail_for_good(cudaStream_t stream) {
  devices.queue(of(stream), [](int64_t& time_ns) {
    if (time_ns <= now_ns()) devices.sticky_error = cudaErrorAssert;
    return false;
  });
}

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t stream) ON_DEVICE(
  if (sleepers().contains(kernel)) run_for(stream, *static_cast<int64_t*>(arguments[0]));
  if (assertions().contains(kernel)) fail_for_good(stream))

cudaError_t record(Event& event, Stream& stream, bool is_external) {
  if (event.device != stream.device) return cudaErrorInvalidResourceHandle;
  if (event.is_timed && controls.fails_to_record) return cudaErrorInvalidValue;
  controls.timing_records += event.is_timed;
  if (!is_captured(stream)) event.recording = devices.record(stream), event.graph = nullptr;
  else if (is_external) capture->add({Node::kEventRecord, &stream, {}, &event}), controls.event_nodes++;
  else capture->record(event, stream);
  return cudaSuccess;
}

}  // namespace

// Calls that only have to succeed. The headers have declared them with other types.
#define SUCCEEDS(name) extern "C" int succeeding_##name() asm(#name); int succeeding_##name() { return 0; }
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaFree) SUCCEEDS(cudaFreeHost) SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaDeviceEnablePeerAccess) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(cudaUserObjectCreate) SUCCEEDS(cudaUserObjectRelease) SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2) SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasSgemv_v2) SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSgemmStridedBatched) SUCCEEDS(cublasGemmStridedBatchedEx)

extern "C" {

// For the tests.
Controls* stand_in_controls() { return &controls; }
void stand_in_controls_changed() { Lock lock(devices.mutex); devices.advance(), devices.changed.notify_all(); }
void stand_in_skip(int64_t ns) { Lock lock(devices.mutex); devices.skipped_ns += ns; }
void stand_in_wait_until_open(cudaStream_t stream) {
  Lock lock(devices.mutex);
  devices.queue(of(stream), [](int64_t& time_ns) { return time_ns = std::max(time_ns, now_ns()), !controls.is_shut; });
}

// Kernels.
int cublasCreate_v2(void** handle) { *handle = new char; return 0; }
void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  if (strstr(name, "spin_kernel")) sleepers().insert(kernel);
  if (strstr(name, "_assert_async_cuda_kernel")) assertions().insert(kernel);
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t memory, cudaStream_t stream) {
  configured = {grid, block, memory, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* memory, cudaStream_t* stream) {
  *grid = configured.grid, *block = configured.block, *memory = configured.memory, *stream = configured.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void* k, dim3, dim3, void** a, size_t, cudaStream_t s) { return launch(k, a, s); }
cudaError_t cudaLaunchKernel(const void* k, dim3, dim3, void** a, size_t, cudaStream_t s) { return launch(k, a, s); }

// Errors.
cudaError_t cudaPeekAtLastError() { return devices.sticky_error ? devices.sticky_error : last_error; }
cudaError_t cudaGetLastError() { const auto error = cudaPeekAtLastError(); last_error = cudaSuccess; return error; }
const char* cudaGetErrorName(cudaError_t error) { return error == cudaErrorAssert ? "cudaErrorAssert" : "cudaError"; }
const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = error == cudaErrorAssert ? "device-side assert triggered" : "error " + std::to_string(error);
  return text.c_str();
}

// Devices and their memory.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = controls.contexts >> device & 1;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { *context = reinterpret_cast<CUcontext>(8); return CUDA_SUCCESS; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = nullptr;
  if (result) *result = cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible ? 1 + std::ranges::count(std::string(visible), ',') : kDevices;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) { *device = current_device; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { current_device = device; ON_DEVICE() }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { *value = 1; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -5; return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 80ull << 30; return cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "stand-in");
  p->uuid.bytes[15] = char(device + 1), p->major = 9, p->multiProcessorCount = 132, p->warpSize = 32;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->sharedMemPerBlock = 49152;
  p->totalGlobalMem = 80ull << 30;
  for (int i = 0; i < 3; i++) p->maxGridSize[i] = 65535, p->maxThreadsDim[i] = 1024;
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) ON_DEVICE(
  *attributes = {};
  const auto block = pinned.lower_bound(static_cast<const char*>(memory));
  if (block != pinned.end() && memory < block->first + block->second) attributes->type = cudaMemoryTypeHost)
cudaError_t cudaMalloc(void** memory, size_t size)
ON_DEVICE(*memory = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))
cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) 
ON_DEVICE(*memory = calloc(1, size + 1), pinned[static_cast<char*>(*memory)] = size)
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) ON_DEVICE(memmove(to, from, size))
cudaError_t cudaDeviceSynchronize() SYNCHRONISE(
  std::vector<std::shared_ptr<Recording>> ends;
  for (Stream* stream : std::set(devices.used)) ends.push_back(devices.record(*stream));
  for (auto& end : ends) if (auto error = devices.synchronize(lock, *end)) return error)

// Streams.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int)
ON_DEVICE(*stream = reinterpret_cast<cudaStream_t>(new Stream{current_device}))
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) SYNCHRONISE(return devices.synchronize(lock, *devices.record(of(stream))))
cudaError_t cudaStreamQuery(cudaStream_t stream) QUERY(
  if (is_captured(of(stream))) return spoil_capture(call);
  if (!of(stream).tasks.empty() || of(stream).time_ns > now_ns()) return cudaErrorNotReady)
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) ON_DEVICE(
  if (capture && of(event).graph == capture) capture->wait(of(event), of(stream));
  else if (of(event).recording && !is_captured(of(stream))) devices.wait(of(stream), of(event).recording))

// Events.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) ON_DEVICE(
  controls.events++;
  *event = reinterpret_cast<cudaEvent_t>(new Event{current_device, !(flags & cudaEventDisableTiming)}))
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) ON_DEVICE(return record(of(event), of(stream), false))
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
ON_DEVICE(return record(of(event), of(stream), flags & cudaEventRecordExternal))
cudaError_t cudaEventQuery(cudaEvent_t event) QUERY(
  if (of(event).graph) return cudaErrorCapturedEvent;
  if (!is_reached(of(event))) return cudaErrorNotReady)
cudaError_t cudaEventSynchronize(cudaEvent_t event) SYNCHRONISE(
  if (auto recording = of(event).recording) return devices.synchronize(lock, *recording))
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) QUERY(
  const Event &a = of(first), &b = of(second);
  if (!a.is_timed || !b.is_timed || !a.recording || !b.recording || controls.fails_to_read) return cudaErrorInvalidResourceHandle;
  if (!is_reached(a) || !is_reached(b)) return cudaErrorNotReady;
  *ms = (b.recording->time_ns + b.recording->skipped_ns - a.recording->time_ns - a.recording->skipped_ns) / 1e6)

// Graphs.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, thread_mode); return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status)
ON_DEVICE(*status = is_captured(of(stream)) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  const cudaError_t error = cudaStreamIsCapturing(stream, status);
  Graph* own = error || !*status ? nullptr : capture;
  if (id) *id = uintptr_t(own);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(own);
  return error;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) ON_DEVICE(capture = new Graph{&of(stream), mode})
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* handle) ON_DEVICE(
  Graph& graph = *std::exchange(capture, nullptr);
  *handle = reinterpret_cast<cudaGraph_t>(&graph);
  if (graph.is_spoilt) return cudaErrorStreamCaptureInvalidated;
  if (!graph.is_joined()) return cudaErrorStreamCaptureUnjoined)
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { of(graph).is_destroyed = true; return cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  auto& own = of(graph).nodes;
  *count = nodes ? std::min(*count, own.size()) : std::max<size_t>(1, own.size());  // torch warns of an empty graph
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = reinterpret_cast<cudaGraphNode_t>(&own[i]);
  return cudaSuccess;
}
cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = of(node).kind == Node::kEventRecord ? cudaGraphNodeTypeEventRecord : cudaGraphNodeTypeKernel;
  return cudaSuccess;
}
cudaError_t cudaGraphEventRecordNodeGetEvent(cudaGraphNode_t node, cudaEvent_t* event) ON_DEVICE(
  if (!(*event = reinterpret_cast<cudaEvent_t>(of(node).event))) return cudaErrorInvalidValue)
cudaError_t cudaGraphExecEventRecordNodeSetEvent(cudaGraphExec_t executable, cudaGraphNode_t node, cudaEvent_t event) ON_DEVICE(
  const Graph& graph = of(executable).graph;
  if (graph.is_destroyed) fputs("stand-in: a node was used after its graph was destroyed\n", stderr), abort();
  of(executable).nodes.at(&of(node) - graph.nodes.data()).event = &of(event))
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long)
ON_DEVICE(*executable = reinterpret_cast<cudaGraphExec_t>(new Executable{of(graph)}))
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) ON_DEVICE(of(executable).launch(of(stream)))
}
