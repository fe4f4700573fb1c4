// The device's streams, which are threads, and its events.
//
// Each stream keeps a clock of its own, which its work advances by exactly the planted time, and which its
// thread then waits for. So, as on a GPU, a busy host does not change how long the work takes.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <thread>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2, kStreams = 16;
constexpr double kClockRate = 1.00003;  // against the host's

inline int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// What the tests look at, and what they can make go wrong.
struct Books {
  std::atomic<int64_t> synchronisations, events, timing_records, streams_on_tensors, works;
  std::atomic<int64_t> contexts;  // a bit for each device
  std::atomic<int64_t> skipped_ns, fails_to_record, fails_to_read;
};
inline Books books;

class Stream {
 public:
  using Task = std::function<void(int64_t& clock_ns)>;
  std::atomic<bool> is_capturing{false};

  static Stream& of(const c10::Stream& stream) {
    static auto& all = *new std::array<std::array<Stream, kStreams>, kDevices>;
    return all.at(stream.device_index()).at(stream.id());
  }

  void put(Task task) {
    if (is_capturing) return;
    std::call_once(started_, [this] { std::thread([this] { run(); }).detach(); });
    std::lock_guard lock(mutex_);
    tasks_.emplace_back(now_ns(), std::move(task));
    has_tasks_.notify_one();
  }

 private:
  void run() {
    for (int64_t clock_ns = 0;;) {
      std::unique_lock lock(mutex_);
      has_tasks_.wait(lock, [this] { return !tasks_.empty(); });
      auto [queued_ns, task] = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task(clock_ns = std::max(clock_ns, queued_ns));
      std::this_thread::sleep_for(std::chrono::nanoseconds(clock_ns - now_ns()));
    }
  }

  std::once_flag started_;
  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::deque<std::pair<int64_t, Task>> tasks_;
};

// A place in a stream.
class Stamp {
 public:
  explicit Stamp(const c10::Stream& stream) {
    if (Stream::of(stream).is_capturing) at_->reached = 1;
    Stream::of(stream).put([at = at_](int64_t& clock_ns) {
      at->host_ns = clock_ns;
      at->device_ns = clock_ns * kClockRate + books.skipped_ns;
      at->reached = 1;
      at->reached.notify_all();
    });
  }

  bool is_reached() const { return at_->reached; }
  int64_t device_ns() const { return at_->device_ns; }
  void wait() const { at_->reached.wait(0); }
  void hold(const c10::Stream& stream) const {
    Stream::of(stream).put([*this](int64_t& clock_ns) {
      wait();
      clock_ns = std::max(clock_ns, at_->host_ns);
    });
  }

 private:
  struct At {
    std::atomic<int> reached{0};
    int64_t host_ns = 0, device_ns = 0;
  };
  std::shared_ptr<At> at_ = std::make_shared<At>();
};

// As in CUDA 12, a device gets a context when a thread sets it or uses it, and each thread begins on the first.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::DeviceIndex device = 0;
  static inline thread_local std::array<c10::StreamId, kDevices> streams{};

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, device}; }
  void uncheckedSetDevice(c10::Device to) const noexcept override { device = to.index(); }
  void setDevice(c10::Device to) const override { books.contexts |= 1 << (device = to.index()); }
  c10::Device exchangeDevice(c10::Device to) const override {
    const auto before = getDevice();
    setDevice(to);
    return before;
  }

  c10::Stream getStream(c10::Device of) const override { return stream(of, streams.at(index(of))); }
  c10::Stream getDefaultStream(c10::Device of) const override { return stream(of, 0); }
  c10::Stream getNewStream(c10::Device of, int) const override {
    static std::atomic<int> made;
    return stream(of, 1 + made++ % (kStreams - 2));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device of, bool) const override { return stream(of, kStreams - 1); }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(streams.at(to.device_index()), to.id()));
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    setDevice(getDevice());
    return Stream::of(stream).is_capturing;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    TORCH_CHECK(!(is_timed && books.fails_to_record), "the device is out of events");
    setDevice(getDevice());
    books.timing_records += is_timed;
    books.events += !*event;
    delete stamp(std::exchange(*event, new Stamp(stream)));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    books.events--;
    delete stamp(event);
  }
  void block(void* event, const c10::Stream& stream) const override { stamp(event)->hold(stream); }
  bool queryEvent(void* event) const override {
    setDevice(getDevice());
    return stamp(event)->is_reached();
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    TORCH_CHECK(!books.fails_to_read, "the device's clock cannot be read");
    return static_cast<float>((stamp(second)->device_ns() - stamp(first)->device_ns()) / 1e6);
  }

  void synchronizeEvent(void* event) const override {
    books.synchronisations++;
    stamp(event)->wait();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    books.synchronisations++;
    Stamp(stream).wait();
  }
  void synchronizeDevice(c10::DeviceIndex of) const override {
    books.synchronisations++;
    for (int id = 0; id < kStreams; id++) Stamp(stream({kType, of}, id)).wait();
  }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override {
    books.streams_on_tensors++;
  }

 private:
  static Stamp* stamp(void* event) { return static_cast<Stamp*>(event); }
  static c10::DeviceIndex index(c10::Device of) { return of.has_index() ? of.index() : device; }
  static c10::Stream stream(c10::Device of, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kType, index(of)}, id);
  }
};

inline c10::Stream current_stream(c10::Device device = kType) { return Guard().getStream(device); }

}  // namespace sim
