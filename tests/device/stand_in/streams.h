// The stand-in's devices. Nothing runs on them: each stream works out when its tasks would end, as far as
// that is known yet. So their times are exact on a busy machine, and they need next to no CPU.
#pragma once

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace stand_in {

constexpr int kDevices = 8;
constexpr int64_t kUnknown = INT64_MAX;

inline int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Memory that all ranks of a job share.
template <typename T>
T& shared(const std::string& name) {
  const char* folder = getenv("STAND_IN_FOLDER");
  const int fd = open((std::string(folder ? folder : ".") + "/stand-in-" + name).c_str(), O_RDWR | O_CREAT, 0600);
  if (ftruncate(fd, sizeof(T))) abort();
  void* memory = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  return *static_cast<T*>(memory);
}

// Moves its stream's time on to its own end. It returns false if that is not known yet, and is asked again.
using Task = std::function<bool(int64_t& time_ns)>;

struct Recording {  // of an event
  int64_t time_ns = kUnknown;
  int64_t skipped_ns = 0;  // how far the device's clock is ahead
};

struct Stream {
  int device;
  int64_t time_ns = 0;
  std::deque<std::pair<int64_t, Task>> tasks;  // each with the time at which it was queued
};

// All of it is under `mutex`, and is never destroyed.
struct Devices {
  std::mutex mutex;
  std::condition_variable changed;
  std::set<Stream*> used, blocked;
  cudaError_t sticky_error = cudaSuccess;
  int64_t skipped_ns = 0;

  void queue(Stream& stream, Task task) {
    if (used.empty()) std::thread([this] { follow_other_ranks(); }).detach();
    used.insert(&stream), blocked.insert(&stream);
    stream.tasks.emplace_back(now_ns(), std::move(task));
    advance();
  }

  std::shared_ptr<Recording> record(Stream& stream) {
    auto recording = std::make_shared<Recording>();
    queue(stream, [=, this](int64_t& time_ns) { return *recording = {time_ns, skipped_ns}, true; });
    return recording;
  }

  void wait(Stream& stream, std::shared_ptr<Recording> recording) {
    queue(stream, [=](int64_t& time_ns) {
      return recording->time_ns != kUnknown && (time_ns = std::max(time_ns, recording->time_ns), true);
    });
  }

  // The host waits.
  cudaError_t synchronize(std::unique_lock<std::mutex>& lock, const Recording& recording) {
    for (int64_t left_ns; !sticky_error && (left_ns = recording.time_ns - now_ns()) > 0;) {
      changed.wait_for(lock, std::chrono::nanoseconds(std::min<int64_t>(left_ns, 1'000'000'000)));
    }
    return sticky_error;
  }

  void advance() {
    for (bool has_moved = true; std::exchange(has_moved, false) && !sticky_error;) {
      for (Stream* stream : blocked) {
        for (auto& tasks = stream->tasks; !tasks.empty(); tasks.pop_front(), has_moved = true) {
          stream->time_ns = std::max(stream->time_ns, tasks.front().first);
          if (!tasks.front().second(stream->time_ns)) break;
        }
      }
      std::erase_if(blocked, [](Stream* stream) { return stream->tasks.empty(); });
      if (has_moved || sticky_error) changed.notify_all();
    }
  }

  void tell_other_ranks() {
    news()++;
    syscall(SYS_futex, &news(), FUTEX_WAKE, INT_MAX);
  }

 private:
  static std::atomic<int>& news() {
    static auto& count = shared<std::atomic<int>>("news");
    return count;
  }

  void follow_other_ranks() {
    for (const timespec at_most{0, 50'000'000};;) {
      const int seen = news();
      std::unique_lock lock(mutex);
      advance();
      lock.unlock();
      syscall(SYS_futex, &news(), FUTEX_WAIT, seen, &at_most);
    }
  }
};

inline Devices& devices = *new Devices;
inline thread_local int current_device = 0;

inline Stream& of(cudaStream_t handle) {
  static auto* defaults = new Stream[kDevices]{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  return uintptr_t(handle) <= 2 ? defaults[current_device] : *reinterpret_cast<Stream*>(handle);
}

}  // namespace stand_in
