// Turns the records of queued calls into events. collexport/probe/device/event_reader.py explains the rules.
#pragma once

#include <algorithm>

#include "event_times.h"

namespace collexport {

// As in Python, but `ends` has only those of the Python kernel's calls.
struct Reading {
  int64_t events = 0, own_calls = 0, other_calls = 0;
  std::vector<std::tuple<int64_t, std::optional<int64_t>, std::optional<int64_t>>> ends;
};

class EventReader {
 public:
  int64_t dropped;

  // It goes on where the Python reader has stopped.
  EventReader(py::handle earlier, EventPool& pool, std::shared_ptr<Ring> pending)
      : dropped(field<int64_t>(earlier, "dropped")),
        pool_(pool),
        pending_(std::move(pending)),
        order_ns_(field<int64_t>(earlier, "order_ns")) {
    if (pool.has_timestamps) {
      times_ = std::make_unique<TimestampSource>(pool, earlier.attr("times"));
    } else {
      times_ = std::make_unique<PollingSource>(pool);
    }
    Copies copies;
    for (const auto record : earlier.attr("queue")) queue_.push_back(copy(record, copies));
    for (const auto record : earlier.attr("ends")) ends_.push_back(copy(record, copies));
    for (const auto [call, start] : py::dict(earlier.attr("starts"))) starts_[call.cast<int64_t>()] = copy(start, copies);
  }

  bool is_idle() const { return queue_.empty() && ends_.empty(); }
  int64_t uncertainty_ns() const { return times_->uncertainty_ns(); }

  std::optional<int64_t> behind_since_ns() const {
    return queue_.empty() ? std::nullopt : std::optional(queue_.front()->queued_ns);
  }

  Reading read(Ring* ring, bool has_failed) {
    Reading reading;
    std::vector<Record> records;
    pending_->drain(records, MAX_WRITER_WAITS);
    has_failed |= bool(pool_.error);
    for (const Record& record : records) add(record, !has_failed, reading);
    if (!has_failed) publish(reached(), ring, reading);
    return reading;
  }

  Reading flush(Ring* ring) {
    Records records = std::exchange(ends_, {});
    for (auto& record : std::exchange(queue_, {})) dropped += record->dropped_after, records.push_back(record);
    for (const auto& record : records) {
      record->order_ns = record->time_ns = record->queued_ns;
      record->flags = (record->flags | FLAG_UNTIMED) & ~FLAG_DEVICE;
      if (record->event_id) pool_.release(record->event_id);
    }
    Reading reading;
    publish(std::move(records), ring, reading);
    return reading;
  }

 private:
  using Shared = std::shared_ptr<DeviceRecord>;
  using Records = std::vector<Shared>;
  using Copies = std::map<PyObject*, Shared>;

  static Shared copy(py::handle record, Copies& copies) {
    if (record.is_none()) return nullptr;
    if (copies.contains(record.ptr())) return copies[record.ptr()];
    const auto number = [&](const char* name) { return field<int64_t>(record, name); };
    return copies[record.ptr()] = std::make_shared<DeviceRecord>(DeviceRecord{
               number("phase"), number("queued_ns"), number("flags"), number("event_id"), number("backward"),
               number("call"), field<decltype(DeviceRecord::rest)>(record, "rest"), number("unreached_ns"),
               copy(record.attr("start"), copies), copy(record.attr("wait"), copies),
               field<std::optional<int64_t>>(record, "device_ns"), number("time_ns"), number("order_ns"),
               number("dropped_after")});
  }

  void add(const Record& fields, bool needs_event, Reading& reading) {
    const int64_t phase = fields[0], queued_ns = fields[1], call = fields[4];
    const int64_t event_id = fields[2] >> LEAD_SHIFT, flags = fields[2] - (event_id << LEAD_SHIFT);
    auto record = std::make_shared<DeviceRecord>(
        DeviceRecord{phase, queued_ns, flags, event_id, fields[3], call, {}, queued_ns});
    std::copy(fields.end() - record->rest.size(), fields.end(), record->rest.begin());
    const auto start = starts_.find(call);
    if (phase == PHASE_END && start != starts_.end()) record->start = starts_.extract(start).mapped();
    const bool lacks_event = needs_event && !event_id && !(flags & (FLAG_UNTIMED | FLAG_FAILED));
    if (lacks_event || (phase == PHASE_END && !record->start)) {
      if (event_id) pool_.release(event_id);
      ++(queue_.empty() ? dropped : queue_.back()->dropped_after);
      if (flags & FLAG_HOOKED) tell_of_end(call, std::nullopt, std::nullopt, reading);
      return;
    }
    if (phase == PHASE_START) {
      starts_[call] = record;
      if (starts_.size() > size_t(pool_.size)) starts_.erase(std::min_element(
          starts_.begin(), starts_.end(), [](auto& a, auto& b) { return a.second->queued_ns < b.second->queued_ns; }));
    } else if (phase == PHASE_WAIT && start != starts_.end()) {
      start->second->wait = record;
    }
    queue_.push_back(std::move(record));
  }

  Records reached() {
    Records records;
    const int64_t asked_ns = now_ns();
    const auto is_reached = [&](DeviceRecord& record) {
      if (!record.event_id || times_->read(record)) return true;
      record.unreached_ns = asked_ns;
      return false;
    };
    for (; !queue_.empty() && (queue_[0]->phase == PHASE_END || is_reached(*queue_[0])); queue_.pop_front()) {
      dropped += queue_[0]->dropped_after;
      (queue_[0]->phase == PHASE_END ? ends_ : records).push_back(std::move(queue_[0]));
    }
    for (auto& end : std::exchange(ends_, {})) (is_reached(*end) ? records : ends_).push_back(std::move(end));
    for (const auto& record : records) time(*record);
    return records;
  }

  void time(DeviceRecord& record) {
    if (record.device_ns) record.time_ns = times_->host_ns(*record.device_ns);
    if (!record.start) {
      record.order_ns = order_ns_ = std::max(order_ns_, record.time_ns);
      return;
    }
    record.time_ns = std::max(record.time_ns ? record.time_ns : record.queued_ns, record.start->time_ns);
    record.order_ns = std::max(record.time_ns, record.start->order_ns);
    if (!(record.flags & FLAG_FAILED) && !is_true_end(record, *record.start)) record.flags |= FLAG_UNTIMED;
  }

  bool is_true_end(const DeviceRecord& end, const DeviceRecord& start) const {
    if (!end.device_ns) return false;
    if (!start.wait) return !start.device_ns || *end.device_ns >= *start.device_ns - 2 * uncertainty_ns();
    const bool was_held = start.wait->device_ns && *end.device_ns - *start.wait->device_ns > BACK_TO_BACK_NS;
    return was_held && end.time_ns - end.queued_ns > uncertainty_ns();
  }

  void publish(Records records, Ring* ring, Reading& reading) {
    std::stable_sort(records.begin(), records.end(), [](auto& a, auto& b) { return a->order_ns < b->order_ns; });
    reading.events = records.size();
    for (const auto& record : records) {
      if (ring) ring->put(record->fields());
      reading.own_calls += record->phase == PHASE_START && record->flags & FLAG_BLOCKING;
      reading.other_calls += record->phase == PHASE_START && record->flags & FLAG_SIDE_STREAM;
      if (record->flags & FLAG_HOOKED) tell_of_end(record->call, record->time_ns, record->duration_ns(), reading);
    }
  }

  void tell_of_end(int64_t call, std::optional<int64_t> time_ns, std::optional<int64_t> duration_ns, Reading& reading) {
    if (const auto callback = pool_.take_on_end(call)) return callback(time_ns, duration_ns);
    reading.ends.emplace_back(call, time_ns, duration_ns);
  }

  EventPool& pool_;
  const std::shared_ptr<Ring> pending_;
  std::unique_ptr<TimeSource> times_;
  std::deque<Shared> queue_;
  Records ends_;
  std::map<int64_t, Shared> starts_;  // by call
  int64_t order_ns_;
};

}  // namespace collexport
