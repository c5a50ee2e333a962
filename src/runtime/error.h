// Errors. Inside the core they are exceptions; the C API turns them into a status and a message.
#pragma once

#include <octavo/octavo.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace octavo {

class Error : public std::runtime_error {
 public:
  Error(octavo_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] octavo_status status() const { return status_; }

 private:
  octavo_status status_;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn]] void fail(octavo_status status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

// Name the argument, what it must be and what came. The op's name is added on the way out.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(OCTAVO_INVALID_ARGUMENT, parts...);
}

}  // namespace octavo
