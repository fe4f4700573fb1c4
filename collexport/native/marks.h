// The twin of collexport/probe/device/marks.py, which both kernels use where this one is loaded.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <ctime>
#include <deque>
#include <mutex>

namespace collexport {

constexpr int64_t kNoMark = 0;

inline int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

class Marks {
 public:
  std::atomic<bool> has_seen_graph{false};

  Marks(const std::string& device, int64_t size, bool is_timed) : device_(device), is_timed_(is_timed) {
    const auto flag = is_timed ? c10::EventFlag::BACKEND_DEFAULT : c10::EventFlag::PYTORCH_DEFAULT;
    for (int64_t mark = 0; mark <= size; mark++) events_.emplace_back(device_.type(), flag);
    for (int64_t mark = size; mark > kNoMark; mark--) free_.push_back(mark);
  }

  c10::Stream stream(int64_t id) const { return c10::Stream(c10::Stream::UNSAFE, device_, id); }
  int64_t current_stream() const { return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).id(); }

  int64_t record(int64_t stream_id) {
    return guarded(kNoMark, [&] {
      const int64_t mark = is_captured(stream(stream_id)) ? kNoMark : take();
      if (mark) events_[mark].record(stream(stream_id));
      return mark;
    });
  }

  bool is_capturing(int64_t stream_id) {
    return guarded(false, [&] { return is_captured(stream(stream_id)) && (has_seen_graph = true); });
  }

  auto read(int64_t previous, const std::vector<int64_t>& marks, bool in_order) const {
    std::vector<std::optional<double>> gaps_ms;
    for (const int64_t mark : marks) {
      auto& gap_ms = gaps_ms.emplace_back();
      if (events_.at(mark).query()) {
        gap_ms = previous && is_timed_ ? events_.at(previous).elapsedTime(events_[mark]) : 0;
        previous = mark;
      } else if (in_order) {
        break;
      }
    }
    return std::pair(gaps_ms, now_ns());
  }

  void release(int64_t mark) {
    std::lock_guard lock(mutex_);
    free_.push_back(mark);
  }

  std::string problem() {
    std::lock_guard lock(mutex_);
    return problem_;
  }

 private:
  // With a torch that cannot tell, Python makes no Marks of this kind.
  static bool is_captured(const auto& stream) {
    if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
    return true;
  }

  // Recording returns to the thread's device by setting it, and that would create a context there.
  template <typename T>
  T guarded(T otherwise, const auto& function) {
    try {
      const c10::DeviceGuard guard(device_);
      return function();
    } catch (const std::exception& error) {
      std::lock_guard lock(mutex_);
      problem_ = error.what();
      problem_.resize(std::min(problem_.find('\n'), problem_.size()));
      return otherwise;
    }
  }

  int64_t take() {
    std::lock_guard lock(mutex_);
    if (free_.empty() || !problem_.empty()) return kNoMark;
    const int64_t mark = free_.back();
    free_.pop_back();
    return mark;
  }

  const c10::Device device_;
  const bool is_timed_;
  std::deque<c10::Event> events_;
  std::mutex mutex_;  // never held during a call of the driver
  std::vector<int64_t> free_;
  std::string problem_;
};

// A backend ends its Work's profiling range while its own stream is current. That is the only place to see it.
class Listener {
 public:
  explicit Listener(const Marks& marks) : marks_(marks), callers_(marks.current_stream()) {}

  void begin() {
    listening = this;
    auto callback = at::RecordFunctionCallback(nullptr, [](const at::RecordFunction&, at::ObserverContext*) {
      if (!listening) return;
      if (const int64_t id = listening->marks_.current_stream(); id != listening->callers_) listening->found_ = id;
    });
    handle_ = at::addThreadLocalCallback(callback.scopes({at::RecordScope::USER_SCOPE}));
  }

  std::optional<int64_t> end() {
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
  const int64_t callers_;
  at::CallbackHandle handle_ = 0;
  std::optional<int64_t> found_;
};

}  // namespace collexport
