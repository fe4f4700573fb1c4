// The pool of CUDA events in C++. collexport/probe/device/event_pool.py documents its methods.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <bit>
#include <ctime>
#include <deque>
#include <map>
#include <mutex>

#include "python_objects.h"

namespace collexport {

using Handle = uintptr_t;  // of a stream or an event
constexpr int64_t kNoEvent = 0;

inline int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Python looks up these functions, so that the build needs neither CUDA's headers nor its libraries.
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

class EventPool {
 public:
  using Between = std::optional<std::pair<int64_t, int64_t>>;
  // It gets a call's end time and its duration, if that is known; or nothing, if the end was dropped.
  using OnEnd = std::function<void(std::optional<int64_t> time_ns, std::optional<int64_t> duration_ns)>;
  static constexpr int64_t kPollNs = 1'000'000;

  const bool has_timestamps;
  const int64_t size;
  std::atomic<int> error;
  std::atomic<bool> has_seen_capture;
  std::atomic<int64_t> polled_ns;

  // It succeeds the Python pool, and can read that one's events. Its own have the ids after those.
  EventPool(py::handle earlier, const Runtime::Addresses& addresses)
      : has_timestamps(field<bool>(earlier, "has_timestamps")),
        size(field<int64_t>(earlier, "size")),
        error(field<int>(earlier, "error")),
        has_seen_capture(field<bool>(earlier, "has_seen_capture")),
        polled_ns(field<int64_t>(earlier, "polled_ns")),
        runtime_(std::bit_cast<Runtime>(addresses)),
        device_(c10::DeviceType::CUDA, field<int>(earlier, "device")),
        memory_(earlier.attr("handles")),
        polled_(2 * size + 1) {
    for (int64_t id = 2 * size; id > size; id--) free_.push_back(id);
  }

  Handle current_stream() const {
    Handle stream = 0;
    runtime_.current_stream(device_.index(), &stream);
    return stream;
  }

  int64_t take() {
    return guarded(kNoEvent, [&] { return take_free(); });
  }

  Handle handle(int64_t id) const { return events_[id]; }

  void release(int64_t id) {
    std::lock_guard lock(mutex_);
    if (const auto polled = std::exchange(polled_.at(id), nullptr)) polled->event = 0;
    if (id > size) free_.push_back(id);
  }

  int64_t record(Handle stream, bool may_be_captured = true) {
    return guarded(kNoEvent, [&] {
      const int64_t id = may_be_captured && is_captured(stream) ? kNoEvent : take_free();
      if (!id || !succeeds(runtime_.record(events_[id], stream))) return kNoEvent;
      if (!has_timestamps) {
        std::lock_guard lock(mutex_);
        unreached_[stream].push_back(polled_[id] = std::make_shared<Polled>(Polled{events_[id]}));
      }
      return id;
    });
  }

  bool is_capturing(Handle stream) {
    return guarded(false, [&] { return is_captured(stream) && (has_seen_capture = true); });
  }

  // Returns nothing if either event has not been reached.
  std::optional<float> elapsed_ms(int64_t first, int64_t second) {
    float ms;
    return succeeds(runtime_.elapsed(&ms, events_[first], events_[second])) ? std::optional(ms) : std::nullopt;
  }

  bool poll() {
    while (!is_stopping_.exchange(false) && !error) {
      const int64_t began_ns = now_ns();
      poll_once();
      polled_ns = began_ns;
      const int64_t next_ns = (now_ns() / kPollNs + 1) * kPollNs;
      const timespec next{next_ns / 1'000'000'000, next_ns % 1'000'000'000};
      clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, nullptr);
    }
    return !error;
  }

  void stop_polling() { is_stopping_ = true; }

  // Nobody polls an event of the Python pool any more, so it is known only to be later than `unreached_ns`.
  Between polled(int64_t id, int64_t unreached_ns) {
    if (id <= size) return succeeds(runtime_.query(events_[id])) ? Between({unreached_ns, now_ns()}) : Between();
    std::lock_guard lock(mutex_);
    return polled_[id]->between_ns;
  }

  void call_at_end(int64_t call, OnEnd callback) {
    std::lock_guard lock(mutex_);
    on_end_[call] = std::move(callback);
  }

  OnEnd take_on_end(int64_t call) {
    std::lock_guard lock(mutex_);
    auto entry = on_end_.extract(call);
    return entry ? std::move(entry.mapped()) : nullptr;
  }

 private:
  struct Polled {
    Handle event;  // 0 once the event has been released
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
    if (free_.empty() || error) return kNoEvent;
    const int64_t id = free_.back();
    free_.pop_back();
    lock.unlock();
    const unsigned flags = has_timestamps ? 0 : Runtime::kDisableTiming;
    return events_[id] || succeeds(runtime_.create_event(&events_[id], flags)) ? id : kNoEvent;
  }

  // A stream reaches its events in order, so only the first of each is queried.
  void poll_once() {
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
  const Memory memory_;
  Handle* const events_ = memory_.at<Handle>();  // by id
  std::atomic<bool> is_stopping_{false};
  std::mutex mutex_;  // guards the members below, and is never held during a call of the driver
  std::vector<int64_t> free_;
  std::vector<std::shared_ptr<Polled>> polled_;                      // by event id
  std::map<Handle, std::deque<std::shared_ptr<Polled>>> unreached_;  // by stream
  std::map<int64_t, OnEnd> on_end_;                                  // by call
};

// Finds the old NCCL backend's own stream, which is current only while it ends a Work's profiling range.
class StreamFinder {
 public:
  explicit StreamFinder(const EventPool& pool) : pool_(pool), caller_stream_(pool.current_stream()) {}

  void begin() {
    active = this;
    auto callback = at::RecordFunctionCallback(nullptr, [](const at::RecordFunction&, at::ObserverContext*) {
      if (!active) return;
      if (const Handle now = active->pool_.current_stream(); now != active->caller_stream_) active->found_ = now;
    });
    handle_ = at::addThreadLocalCallback(callback.scopes({at::RecordScope::USER_SCOPE}));
  }

  std::optional<Handle> end() {
    at::removeCallback(handle_);
    active = nullptr;
    return found_;
  }

  ~StreamFinder() {
    if (active == this) end();
  }

 private:
  static inline thread_local StreamFinder* active = nullptr;
  const EventPool& pool_;
  const Handle caller_stream_;
  at::CallbackHandle handle_ = 0;
  std::optional<Handle> found_;
};

}  // namespace collexport
