// The writing end of a ring. collexport/protocol/ring.py has the layout and the reader.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace collexport {

using Record = std::array<int64_t, CAPTURED_FIELDS>;

// Goes up in each forked child, which must not write to its parent's ring.
inline std::atomic<int> forks{0};

class RingWriter {
 public:
  RingWriter(void* memory, int64_t records_at, int64_t capacity)
      : cursor_(static_cast<Word*>(memory)),
        records_(cursor_ + records_at / sizeof(Word)),
        capacity_(capacity) {}

  void put(const Record& record) {
    if (forks_ != forks.load(std::memory_order_relaxed)) return;
    int64_t position = cursor_[CURSOR_HEAD].load(std::memory_order_relaxed);
    do {
      if (position - cursor_[CURSOR_TAIL].load(std::memory_order_acquire) >= capacity_) {
        cursor_[CURSOR_DROPPED]++;
        return;
      }
    } while (!cursor_[CURSOR_HEAD].compare_exchange_weak(position, position + 1));
    Word* slot = records_ + position % capacity_ * (1 + record.size());
    for (size_t i = 0; i < record.size(); i++) slot[1 + i].store(record[i], std::memory_order_relaxed);
    slot->store(position + 1, std::memory_order_release);
  }

 private:
  using Word = std::atomic<int64_t>;
  static_assert(Word::is_always_lock_free && sizeof(Word) == sizeof(int64_t));

  Word* const cursor_;
  Word* const records_;
  const int64_t capacity_;
  const int forks_ = forks;
};

}  // namespace collexport
