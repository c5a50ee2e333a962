// A bounded, thread-safe cache that forgets the entry used longest ago.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

namespace octavo {

template <class Value>
class Cache {
 public:
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  // `make` runs unlocked, since it may be slow; of two threads that race, the first to finish is kept.
  template <class Make>
  std::shared_ptr<const Value> get(const std::string& key, const Make& make) {
    if (auto known = find(key)) return known;
    std::shared_ptr<const Value> value = make();
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = places_.try_emplace(key);
    if (!is_new) return place->second->second;
    place->second = entries_.emplace(entries_.begin(), key, value);
    if (entries_.size() > capacity_) {
      places_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return value;
  }

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const Value>>>;

  std::shared_ptr<const Value> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto place = places_.find(key);
    if (place == places_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, place->second);
    return place->second->second;
  }

  size_t capacity_;
  std::mutex mutex_;
  Entries entries_;
  std::unordered_map<std::string, typename Entries::iterator> places_;
};

}  // namespace octavo
