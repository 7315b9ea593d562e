// What the two programs share: options, numbers, and loading the kernel library.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// Removes `name` and the value after it from the arguments, and gives that value.
inline std::optional<std::string> take_option(std::vector<std::string>& arguments, const std::string& name) {
  auto option = std::find(arguments.begin(), arguments.end(), name);
  if (option == arguments.end()) return std::nullopt;
  if (option + 1 == arguments.end()) throw std::runtime_error(name + " needs a value");
  std::string value = option[1];
  arguments.erase(option, option + 2);
  return value;
}

template <typename Number>
Number parse_number(const std::string& text, const std::string& name) {
  Number value{};
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || !(value >= 0)) {
    throw std::runtime_error(name + " must be a number of at least 0, not '" + text + "'");
  }
  return value;
}

// Loading a library registers its ops.
inline void load_library(const std::string& path) {
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
}
