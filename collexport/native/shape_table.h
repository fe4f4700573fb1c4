// Numbers the shapes that calls have, so that a call with new ones needs no new metadata from Python.
#pragma once

#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "ring.h"

namespace collexport {

class ShapeTable {
 public:
  // `memory` is a ring's, or None. The shapes are copied there for an agent that outlives this process.
  explicit ShapeTable(py::handle memory) {
    if (!memory.is_none()) memory_.emplace(memory);
  }

  // Returns 0 if this thread has not added these shapes lately.
  int64_t find(uint64_t hash) const {
    const Recent& entry = recent(hash);
    const bool is_valid = entry.hash == hash && entry.table == id_ && added_bytes_ - entry.added_at < kReusedBytes;
    return is_valid ? entry.number : 0;
  }

  int64_t add(uint64_t hash, std::string json) {
    std::lock_guard lock(mutex_);
    latest_ = latest_ % kMaxNumber + 1;
    recent(hash) = {hash, id_, added_bytes_, latest_};
    if (memory_ && json.size() <= SHAPE_SLOT_BYTES - 2 * sizeof(Word)) {
      Word* head = memory_->at<Word>(SHAPES_AT + latest_ % SHAPE_SLOTS * SHAPE_SLOT_BYTES);
      head[0] = 0, head[1] = json.size();
      std::memcpy(head + 2, json.data(), json.size());
      head[0] = latest_;
    }
    added_bytes_ += weight(json), kept_bytes_ += weight(json);
    kept_.push_back(std::move(json));
    for (; kept_bytes_ > kKeptBytes; kept_.pop_front()) kept_bytes_ -= weight(kept_.front());
    return latest_;
  }

  // Returns a JSON list, with null for the shapes that are forgotten.
  std::string lookup(const std::vector<int64_t>& numbers) {
    std::lock_guard lock(mutex_);
    std::string json = "[";
    for (const int64_t number : numbers) {
      const size_t age = (latest_ - number + kMaxNumber) % kMaxNumber;
      json.append(json.size() > 1 ? "," : "").append(age < kept_.size() ? kept_.rbegin()[age] : "null");
    }
    return json + "]";
  }

 private:
  static constexpr int64_t kMaxNumber = (int64_t{1} << (63 - SHAPES_SHIFT)) - 1;
  // A number is used again only while it is well within both the shared slots and what is kept here.
  static constexpr int64_t kLeastBytes = 128, kReusedBytes = SHAPE_SLOTS / 2 * kLeastBytes;
  static constexpr int64_t kKeptBytes = 16 * kReusedBytes;

  struct Recent {
    uint64_t hash;
    int64_t table, added_at, number;
  };

  static Recent& recent(uint64_t hash) {
    thread_local std::vector<Recent> own(SHAPE_SLOTS);
    return own[hash % SHAPE_SLOTS];
  }

  static int64_t weight(const std::string& json) { return std::max<int64_t>(kLeastBytes, json.size()); }

  static inline Word tables{0};
  const int64_t id_ = ++tables;
  std::optional<Memory> memory_;
  Word added_bytes_{0};
  std::mutex mutex_;  // guards the members below
  int64_t latest_ = 0, kept_bytes_ = 0;
  std::deque<std::string> kept_;
};

}  // namespace collexport
