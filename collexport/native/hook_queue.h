// The queue of the thread that calls the user's hooks. See collexport/probe/capture/native_hooks.py.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "ring.h"

namespace collexport {

// A GC callback keeps these, since Python's own counts need the GIL.
inline std::array<Word, 3> collections;
using GcCounts = std::array<int64_t, 3>;

inline GcCounts collections_so_far() { return {collections[0], collections[1], collections[2]}; }

// The values that the statuses of a call's start and of its end share.
struct CallStart {
  Held plan;
  std::optional<std::string> shapes;  // in JSON, if they are not the plan's
  int64_t sequence_number, time_ns;
  GcCounts gc_counts = collections_so_far();
};

struct HookEvent {
  std::shared_ptr<const CallStart> call;
  bool is_end;
  int64_t time_ns;
  std::optional<int64_t> duration_ns;
  std::optional<std::string> error;
  GcCounts gc_counts = collections_so_far();
  Held from_python;  // if this is set, it is the whole event
};

class HookQueue {
 public:
  Word dropped{0};

  explicit HookQueue(size_t capacity) : capacity_(capacity) {}

  // Python has checked that there is room for an event of its own.
  void put(HookEvent event) {
    if (forks_ != forks) return;
    std::unique_lock lock(mutex_);
    if (events_.size() >= capacity_ && !event.from_python) return void(dropped++);
    events_.push_back(std::move(event));
    lock.unlock();
    has_events_.notify_one();
  }

  std::optional<HookEvent> get(double seconds) {
    std::unique_lock lock(mutex_);
    if (!has_events_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return !events_.empty(); })) {
      return std::nullopt;
    }
    HookEvent event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  size_t size() {
    std::lock_guard lock(mutex_);
    return events_.size();
  }

 private:
  const size_t capacity_;
  const int forks_ = forks;
  std::mutex mutex_;
  std::condition_variable has_events_;
  std::deque<HookEvent> events_;
};

}  // namespace collexport
