// An op's options: a space-separated list of key=value.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/error.h"

namespace octavo {

// A getter without a fallback makes its option required.
class Options {
 public:
  explicit Options(std::string_view list);

  [[nodiscard]] bool has(const std::string& key) const { return entries_.contains(key); }
  std::string word(const std::string& key) { return *take(key, false); }
  bool flag(const std::string& key, bool fallback = false);
  int64_t integer(const std::string& key, int64_t least, int64_t most, std::optional<int64_t> fallback = {});
  double real(const std::string& key, double least, double most, std::optional<double> fallback = {});

  template <class T>
  T choice(const std::string& key, std::initializer_list<std::pair<std::string_view, T>> choices,
           std::optional<T> fallback = {}) {
    const std::string* value = take(key, fallback.has_value());
    if (value == nullptr) return *fallback;
    std::string names;
    for (const auto& [name, result] : choices) {
      if (name == *value) return result;
      names.append(names.empty() ? "" : ", ").append(name);
    }
    fail(OCTAVO_INVALID_ARGUMENT, "option ", key, " must be one of ", names, ", got '", *value, "'");
  }

  // No option is dropped silently: one that no getter asked for is an error.
  void check_all_used() const;

 private:
  struct Entry {
    std::string value;
    bool used = false;
  };

  const std::string* take(const std::string& key, bool optional);

  std::map<std::string, Entry> entries_;
};

}  // namespace octavo
