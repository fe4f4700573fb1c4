// The twin of collexport/probe/device/event_pool.py, which both kernels use where this one is loaded.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <bit>
#include <ctime>
#include <deque>
#include <map>
#include <mutex>

namespace collexport {

using Handle = uintptr_t;  // of a stream or an event
constexpr int64_t kNoMark = 0;

inline int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Python finds these, so that the build needs neither CUDA's headers nor its libraries.
struct Runtime {
  static constexpr int kNotReady = 600, kUnknown = 999;
  static constexpr unsigned kDisableTiming = 2;

  int (*create_event)(Handle* event, unsigned flags);
  int (*record)(Handle event, Handle stream);
  int (*query)(Handle event);
  int (*elapsed)(float* ms, Handle first, Handle second);
  int (*is_capturing)(Handle stream, int* status);
  int (*take_last_error)();
  int (*current_stream)(int32_t device, Handle* stream);

  using Addresses = std::array<uintptr_t, 7>;
};

class Marks {
 public:
  using Between = std::optional<std::pair<int64_t, int64_t>>;
  static constexpr int64_t kPollNs = 1'000'000;

  std::atomic<int> error{0};
  std::atomic<bool> has_seen_capture{false};
  std::atomic<int64_t> polled_ns{0};

  Marks(int device, int64_t size, bool is_timed, const Runtime::Addresses& addresses)
      : runtime_(std::bit_cast<Runtime>(addresses)),
        device_(c10::DeviceType::CUDA, device),
        is_timed_(is_timed),
        events_(size + 1),
        polled_(size + 1) {
    for (int64_t mark = size; mark > kNoMark; mark--) free_.push_back(mark);
  }

  Handle current_stream() const {
    Handle stream = 0;
    runtime_.current_stream(device_.index(), &stream);
    return stream;
  }

  int64_t take() {
    return guarded(kNoMark, [&] { return take_free(); });
  }

  Handle event(int64_t mark) const { return events_.at(mark); }

  void release(int64_t mark) {
    std::lock_guard lock(mutex_);
    if (const auto polled = std::exchange(polled_.at(mark), nullptr)) polled->event = 0;
    free_.push_back(mark);
  }

  int64_t record(Handle stream) {
    return guarded(kNoMark, [&] {
      const int64_t mark = is_captured(stream) ? kNoMark : take_free();
      if (!mark || !succeeds(runtime_.record(events_[mark], stream))) return kNoMark;
      if (!is_timed_) {
        std::lock_guard lock(mutex_);
        unreached_[stream].push_back(polled_[mark] = std::make_shared<Polled>(Polled{events_[mark]}));
      }
      return mark;
    });
  }

  bool is_capturing(Handle stream) {
    return guarded(false, [&] { return is_captured(stream) && (has_seen_capture = true); });
  }

  auto elapsed(int64_t previous, const std::vector<int64_t>& marks, bool in_order) {
    std::vector<std::optional<double>> gaps_ms;
    for (const int64_t mark : marks) {
      auto& gap_ms = gaps_ms.emplace_back();
      if (float ms; succeeds(runtime_.elapsed(&ms, events_.at(previous ? previous : mark), events_.at(mark)))) {
        gap_ms = ms;
        previous = mark;
      } else if (in_order) {
        break;
      }
    }
    return std::pair(gaps_ms, now_ns());
  }

  bool poll() {
    while (!is_stopping_.exchange(false) && !error) {
      const int64_t began_ns = now_ns();
      look();
      polled_ns = began_ns;
      const int64_t next_ns = (now_ns() / kPollNs + 1) * kPollNs;
      const timespec next{next_ns / 1'000'000'000, next_ns % 1'000'000'000};
      clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, nullptr);
    }
    return !error;
  }

  void stop_polling() { is_stopping_ = true; }

  std::vector<Between> polled(const std::vector<int64_t>& marks) {
    std::lock_guard lock(mutex_);
    std::vector<Between> found;
    for (const int64_t mark : marks) found.push_back(polled_.at(mark)->between_ns);
    return found;
  }

 private:
  struct Polled {
    Handle event;  // 0 once its mark has been released
    Between between_ns;
  };

  bool succeeds(int code) {
    if (code) runtime_.take_last_error();  // or torch would blame it on this thread's next kernel
    if (int none = 0; code && code != Runtime::kNotReady) error.compare_exchange_strong(none, code);
    return !code;
  }

  bool is_captured(Handle stream) {
    int status = 0;
    return succeeds(runtime_.is_capturing(stream, &status)) && status;
  }

  // Most calls create a context on the thread's device. The guard sets that back without creating one.
  template <typename T>
  T guarded(T otherwise, const auto& function) {
    try {
      const c10::DeviceGuard guard(device_);
      return function();
    } catch (const std::exception&) {
      const int code = runtime_.take_last_error();
      succeeds(code ? code : Runtime::kUnknown);
      return otherwise;
    }
  }

  int64_t take_free() {
    std::unique_lock lock(mutex_);
    if (free_.empty() || error) return kNoMark;
    const int64_t mark = free_.back();
    free_.pop_back();
    lock.unlock();
    const unsigned flags = is_timed_ ? 0 : Runtime::kDisableTiming;
    return events_[mark] || succeeds(runtime_.create_event(&events_[mark], flags)) ? mark : kNoMark;
  }

  // A stream reaches its events in order, so only the first of each is queried.
  void look() {
    std::unique_lock lock(mutex_);
    for (auto& [stream, queue] : unreached_) {
      for (; !queue.empty(); queue.pop_front()) {
        const Handle event = queue.front()->event;
        lock.unlock();
        const bool is_reached = !event || succeeds(runtime_.query(event));
        lock.lock();
        if (!is_reached) break;
        queue.front()->between_ns = {polled_ns.load(), now_ns()};
      }
    }
  }

  const Runtime runtime_;
  const c10::Device device_;
  const bool is_timed_;
  std::vector<Handle> events_;
  std::atomic<bool> is_stopping_{false};
  std::mutex mutex_;  // for the rest; never held during a call of the driver
  std::vector<int64_t> free_;
  std::vector<std::shared_ptr<Polled>> polled_;                      // by mark
  std::map<Handle, std::deque<std::shared_ptr<Polled>>> unreached_;  // by stream
};

// The old NCCL backend ends its Work's profiling range while its own stream is current. Only there does it show.
class Listener {
 public:
  explicit Listener(const Marks& marks) : marks_(marks), callers_(marks.current_stream()) {}

  void begin() {
    listening = this;
    auto callback = at::RecordFunctionCallback(nullptr, [](const at::RecordFunction&, at::ObserverContext*) {
      if (!listening) return;
      if (const Handle now = listening->marks_.current_stream(); now != listening->callers_) listening->found_ = now;
    });
    handle_ = at::addThreadLocalCallback(callback.scopes({at::RecordScope::USER_SCOPE}));
  }

  std::optional<Handle> end() {
    at::removeCallback(handle_);
    listening = nullptr;
    return found_;
  }

  ~Listener() {
    if (listening == this) end();
  }

 private:
  static inline thread_local Listener* listening = nullptr;
  const Marks& marks_;
  const Handle callers_;
  at::CallbackHandle handle_ = 0;
  std::optional<Handle> found_;
};

}  // namespace collexport
