#include "runtime/launches.h"

#include <cstring>

namespace octavo {

void Launches::add(const KernelLaunch& launch, std::span<const Argument> arguments) {
  Entry& entry = entries_.emplace_back(Entry{launch, {}});
  for (size_t index = 0; index < entry.starts.size(); ++index) {
    entry.starts[index] = bytes_.size();
    if (index < arguments.size()) bytes_.insert(bytes_.end(), arguments[index].begin(), arguments[index].end());
  }
}

void Launches::clear() {
  entries_.clear();
  bytes_.clear();
}

Launches::Pointers Launches::pointers(size_t index) const {
  Pointers result{};
  for (size_t number = 0; number < result.size(); ++number) {
    result[number] = const_cast<std::byte*>(bytes_.data()) + entries_[index].starts[number];
  }
  return result;
}

Argument Launches::all_arguments(size_t index) const {
  const auto& starts = entries_[index].starts;
  return {bytes_.data() + starts.front(), starts.back() - starts.front()};
}

bool Launches::agrees_with(const Launches& other, size_t index) const {
  const Argument own = all_arguments(index), theirs = other.all_arguments(index);
  return (*this)[index] == other[index] && own.size() == theirs.size() &&
         (own.empty() || std::memcmp(own.data(), theirs.data(), own.size()) == 0);
}

}  // namespace octavo
