// How a bad argument is refused.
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
[[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  message << "jitquant: ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) {
    refuse(parts...);
  }
}

}  // namespace turbo
