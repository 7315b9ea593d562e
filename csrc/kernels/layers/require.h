// Argument checks, which throw std::invalid_argument with a message that is joined from several parts.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <vector>

namespace turbo {

using Sizes = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
  const char* separator = "";
  out << '[';
  for (const int64_t size : sizes) {
    out << separator << size;
    separator = ", ";
  }
  return out << ']';
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void throw_invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  message << "jitquant: ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) {
    throw_invalid_argument(parts...);
  }
}

}  // namespace turbo
