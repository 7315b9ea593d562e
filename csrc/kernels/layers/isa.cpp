#include "layers/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "layers/require.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace turbo {

// clang-format off
namespace plain { Kernels make_kernels(); }
namespace avx2 { Kernels make_kernels(); }
namespace avx_vnni { Kernels make_kernels(); }
namespace avx512_vnni { Kernels make_kernels(); }
namespace amx { Kernels make_kernels(); }
namespace neon_dot { Kernels make_kernels(); }
// clang-format on

namespace {

#ifdef JITQUANT_EMULATED
constexpr bool kIsEmulated = true;
#else
constexpr bool kIsEmulated = false;
#endif

#if defined(__x86_64__)
[[maybe_unused]] bool has_avx2() {
  unsigned features = 0;
  unsigned unused = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}

// Some compilers can build AVX-VNNI but do not know its name in __builtin_cpu_supports.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned features = 0;
  unsigned unused = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 &&
         (features & 16) != 0;
}

[[maybe_unused]] bool has_avx512_vnni() {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// Linux enables the AMX registers only for a process that asks, because they enlarge its signal frames.
[[maybe_unused]] bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kTilesAndInt8 = 3U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned features = 0;
  unsigned unused = 0;
  return has_avx512_vnni() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#elif defined(__aarch64__)
[[maybe_unused]] bool has_neon_dot() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}
#endif

int64_t rank_of(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames = {"plain",    "neon_dot",    "avx2",
                                                      "avx_vnni", "avx512_vnni", "amx"};
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  require(found != kNames.end(), "JITQUANT_MAX_ISA is \"", name,
          "\", but must be plain, neon_dot, avx2, avx_vnni, avx512_vnni or amx.");
  return found - kNames.begin();
}

Kernels choose_kernels() {
  std::vector<Kernels> isas = available_kernels();
  const char* highest = std::getenv("JITQUANT_MAX_ISA");
  if (highest != nullptr && *highest != '\0') {
    while (rank_of(isas.back().name) > rank_of(highest)) {
      isas.pop_back();
    }
  }
  return isas.back();
}

}  // namespace

std::vector<Kernels> available_kernels() {
  std::vector<Kernels> isas = {plain::make_kernels()};
  [[maybe_unused]] const auto add_if = [&](bool is_supported, Kernels (*make)()) {
    if (is_supported || kIsEmulated) {
      isas.push_back(make());
    }
  };
#if defined(__x86_64__) && !defined(JITQUANT_WITHOUT_AVX2)
  add_if(has_avx2(), avx2::make_kernels);
#endif
#if defined(__x86_64__) && !defined(JITQUANT_WITHOUT_AVX_VNNI)
  add_if(has_avx_vnni(), avx_vnni::make_kernels);
#endif
#if defined(__x86_64__) && !defined(JITQUANT_WITHOUT_AVX512_VNNI)
  add_if(has_avx512_vnni(), avx512_vnni::make_kernels);
#endif
#if defined(__x86_64__) && !defined(JITQUANT_WITHOUT_AMX)
  add_if(may_use_amx(), amx::make_kernels);
#endif
#if defined(__aarch64__) && !defined(JITQUANT_WITHOUT_NEON_DOT)
  add_if(has_neon_dot(), neon_dot::make_kernels);
#endif
  return isas;
}

const Kernels& kernels() {
  static const Kernels chosen = choose_kernels();
  return chosen;
}

}  // namespace turbo
