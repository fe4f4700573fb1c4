// Finds out when the device reached each CUDA event. collexport/probe/device/event_times.py explains how.
#pragma once

#include <cmath>

#include "event_pool.h"
#include "ring.h"

namespace collexport {

struct DeviceRecord {
  int64_t phase, queued_ns, flags, event_id, backward, call;
  std::array<int64_t, CAPTURED_FIELDS - 5> rest;
  int64_t unreached_ns;
  std::shared_ptr<DeviceRecord> start, wait;
  std::optional<int64_t> device_ns;
  int64_t time_ns = 0, order_ns = 0, dropped_after = 0;

  std::optional<int64_t> duration_ns() const {
    if (flags & (FLAG_UNTIMED | FLAG_FAILED) || !start || !start->device_ns || !device_ns) return std::nullopt;
    return std::max<int64_t>(0, *device_ns - *start->device_ns);
  }

  Record fields() const {
    const int64_t lead = std::max<int64_t>(0, time_ns - queued_ns) << LEAD_SHIFT;
    Record record{phase, time_ns, (flags & ~FLAG_HOOKED) | lead, backward, call};
    std::copy(rest.begin(), rest.end(), record.end() - rest.size());
    return record;
  }
};

class DeviceClock {
 public:
  explicit DeviceClock(py::handle earlier)
      : low_ns_(field<double>(earlier, "low_ns")),
        high_ns_(field<double>(earlier, "high_ns")),
        noted_ns_(field<int64_t>(earlier, "noted_ns")) {}

  int64_t uncertainty_ns() const { return MIN_UNCERTAINTY_NS + (noted_ns_ ? int64_t(high_ns_ - low_ns_) : 0); }

  void note(const DeviceRecord& record, int64_t reached_ns) {
    const double drift_ns = MAX_DRIFT * (reached_ns - std::exchange(noted_ns_, reached_ns));
    low_ns_ -= drift_ns, high_ns_ += drift_ns;
    if (record.queued_ns - *record.device_ns > high_ns_) low_ns_ = -INFINITY, high_ns_ = INFINITY;
    high_ns_ = std::min<double>(high_ns_, reached_ns - *record.device_ns);
    low_ns_ = std::min(std::max<double>(low_ns_, record.unreached_ns - *record.device_ns), high_ns_);
  }

  int64_t host_ns(int64_t device_ns) const { return device_ns + int64_t(high_ns_); }

 private:
  double low_ns_, high_ns_;
  int64_t noted_ns_;
};

// `read` times a record and releases its event, or returns false if the device has not reached it.
class TimeSource {
 public:
  virtual ~TimeSource() = default;
  virtual bool read(DeviceRecord& record) = 0;
  virtual int64_t uncertainty_ns() const = 0;
  virtual int64_t host_ns(int64_t device_ns) const = 0;
};

class TimestampSource final : public TimeSource {
 public:
  TimestampSource(EventPool& pool, py::handle earlier)
      : pool_(pool),
        clock_(earlier.attr("clock")),
        previous_(field<int64_t>(earlier, "previous")),
        device_ns_(field<int64_t>(earlier, "device_ns")) {}

  bool read(DeviceRecord& record) override {
    const auto gap_ms = pool_.elapsed_ms(previous_ ? previous_ : record.event_id, record.event_id);
    if (!gap_ms) return false;
    record.device_ns = device_ns_ += std::llround(*gap_ms * 1e6);
    clock_.note(record, now_ns());
    if (previous_) pool_.release(previous_);
    previous_ = std::exchange(record.event_id, kNoEvent);
    return true;
  }

  int64_t uncertainty_ns() const override { return clock_.uncertainty_ns(); }
  int64_t host_ns(int64_t device_ns) const override { return clock_.host_ns(device_ns); }

 private:
  EventPool& pool_;
  DeviceClock clock_;
  int64_t previous_, device_ns_;
};

class PollingSource final : public TimeSource {
 public:
  explicit PollingSource(EventPool& pool) : pool_(pool) {}

  bool read(DeviceRecord& record) override {
    constexpr int64_t period_ns = EventPool::kPollNs;
    const auto between_ns = pool_.polled(record.event_id, record.unreached_ns);
    if (!between_ns) return false;
    const int64_t earliest_ns = std::max(between_ns->first, record.queued_ns), latest_ns = between_ns->second;
    const int64_t within_ns = record.phase == PHASE_END ? latest_ns - period_ns : earliest_ns;
    record.time_ns = within_ns - within_ns % period_ns + period_ns / 2;
    record.flags |= FLAG_POLLED;
    if (latest_ns - earliest_ns <= MAX_POLL_GAP_NS) {
      record.device_ns = record.time_ns;
    } else if (record.phase != PHASE_END) {
      record.flags |= FLAG_INEXACT;
    }
    pool_.release(std::exchange(record.event_id, kNoEvent));
    return true;
  }

  int64_t uncertainty_ns() const override { return EventPool::kPollNs / 2; }
  int64_t host_ns(int64_t device_ns) const override { return device_ns; }

 private:
  EventPool& pool_;
};

}  // namespace collexport
