// The sequence numbers of one group. collexport/probe/capture/sequence_numbers.py documents them.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <mutex>

namespace collexport {

using Count = std::atomic<int64_t>;
using Channel = std::array<int64_t, 3>;  // operation, peer and tag

class SequenceNumbers {
 public:
  // A channel without a tag is never forgotten, so a plan may keep its count.
  Count& untagged(const Channel& channel) {
    std::lock_guard lock(mutex_);
    return untagged_[channel];
  }

  int64_t take(const Channel& channel, int64_t count) {
    if (!channel[2]) return untagged(channel).fetch_add(count);
    std::lock_guard lock(mutex_);
    const auto [found, is_new] = tagged_.try_emplace(channel);
    if (is_new) found->second = by_use_.emplace(by_use_.end(), channel, 0);
    by_use_.splice(by_use_.end(), by_use_, found->second);
    if (tagged_.size() > MAX_TAGS) {
      tagged_.erase(by_use_.front().first);
      by_use_.pop_front();
    }
    return std::exchange(by_use_.back().second, by_use_.back().second + count);
  }

 private:
  std::mutex mutex_;
  std::map<Channel, Count> untagged_;
  std::list<std::pair<Channel, int64_t>> by_use_;  // the least recently used first
  std::map<Channel, decltype(by_use_)::iterator> tagged_;
};

}  // namespace collexport
