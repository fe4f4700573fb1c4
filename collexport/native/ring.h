// A ring in C++, which needs no GIL. collexport/protocol/ring.py has the layout, and owns the memory.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "python_objects.h"

namespace collexport {

using Record = std::array<int64_t, CAPTURED_FIELDS>;
using Word = std::atomic<int64_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == sizeof(int64_t));

// Goes up in each forked child, which must not write to its parent's ring.
inline std::atomic<int> forks{0};

class Ring {
 public:
  Ring(py::handle memory, int64_t capacity) : memory_(memory), capacity_(capacity) {}

  void put(const Record& record) {
    if (forks_ != forks.load(std::memory_order_relaxed)) return;
    int64_t position = cursor_[CURSOR_HEAD].load(std::memory_order_relaxed);
    do {
      if (position - cursor_[CURSOR_TAIL].load(std::memory_order_acquire) >= capacity_) {
        cursor_[CURSOR_DROPPED]++;
        return;
      }
    } while (!cursor_[CURSOR_HEAD].compare_exchange_weak(position, position + 1));
    Word* slot = slot_at(position);
    for (size_t i = 0; i < record.size(); i++) slot[1 + i].store(record[i], std::memory_order_relaxed);
    slot->store(position + 1, std::memory_order_release);
    // The next record lies in memory that was last used a whole round ago.
    __builtin_prefetch(slot + 2 * kWidth, 1);
    __builtin_prefetch(slot + 3 * kWidth, 1);
  }

  // Takes out the written records. A slot that stays unwritten for `max_drains` drains is skipped.
  void drain(std::vector<Record>& records, int max_drains) {
    const int64_t head = cursor_[CURSOR_HEAD];
    int64_t position = cursor_[CURSOR_TAIL];
    for (; position < head && slot_at(position)->load(std::memory_order_acquire) == position + 1; position++) {
      Record& record = records.emplace_back();
      for (size_t i = 0; i < record.size(); i++) record[i] = slot_at(position)[1 + i];
    }
    if (position < head) {
      drains_at_hole_ = std::exchange(hole_, position) == position ? drains_at_hole_ + 1 : 0;
      if (drains_at_hole_ >= max_drains) position++, cursor_[CURSOR_SKIPPED]++;
    }
    cursor_[CURSOR_TAIL] = position;
  }

 private:
  static constexpr int kWidth = 1 + CAPTURED_FIELDS;

  Word* slot_at(int64_t position) const { return records_ + position % capacity_ * kWidth; }

  const Memory memory_;
  Word* const cursor_ = memory_.at<Word>();
  Word* const records_ = memory_.at<Word>(RECORDS_AT);
  const int64_t capacity_;
  const int forks_ = forks;
  int64_t hole_ = -1, drains_at_hole_ = 0;
};

}  // namespace collexport
