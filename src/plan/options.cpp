#include "plan/options.h"

#include <sstream>

namespace octavo {
namespace {

template <class Number>
Number parse(const std::string& key, const std::string& value, const char* kind, Number least, Number most) {
  std::istringstream stream(value);
  stream.imbue(std::locale::classic());
  Number number{};
  stream >> number;
  require(!stream.fail() && stream.eof() && number >= least && number <= most, "option ", key, " must be ", kind,
          " from ", least, " to ", most, ", got '", value, "'");
  return number;
}

}  // namespace

Options::Options(std::string_view list) {
  std::istringstream stream{std::string(list)};
  for (std::string item; stream >> item;) {
    const size_t equals = item.find('=');
    require(equals != std::string::npos, "options must be written key=value, got '", item, "'");
    const std::string key = item.substr(0, equals);
    require(entries_.emplace(key, Entry{item.substr(equals + 1)}).second, "option ", key, " is given twice");
  }
}

const std::string* Options::take(const std::string& key, bool optional) {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) {
    require(optional, "option ", key, " is required");
    return nullptr;
  }
  entry->second.used = true;
  return &entry->second.value;
}

bool Options::flag(const std::string& key, bool fallback) { return integer(key, 0, 1, fallback ? 1 : 0) != 0; }

int64_t Options::integer(const std::string& key, int64_t least, int64_t most, std::optional<int64_t> fallback) {
  const std::string* value = take(key, fallback.has_value());
  return value != nullptr ? parse(key, *value, "an integer", least, most) : *fallback;
}

double Options::real(const std::string& key, double least, double most, std::optional<double> fallback) {
  const std::string* value = take(key, fallback.has_value());
  return value != nullptr ? parse(key, *value, "a number", least, most) : *fallback;
}

void Options::check_all_used() const {
  for (const auto& [key, entry] : entries_) require(entry.used, "option ", key, " is unknown or has no effect here");
}

}  // namespace octavo
