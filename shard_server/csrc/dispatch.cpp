// Detects at run time which instruction sets the processor has.
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace shardline {

// AVX-512 has a second table, which also uses AMX.
extern const Kernels kernels_portable[], kernels_avx2[], kernels_avx512[],
    kernels_avx512_emulated[], kernels_neon[];

#if defined(__x86_64__)
// A process must ask Linux for the tile registers. That fails if the processor has none, and all
// that have them can multiply int8.
static bool enable_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    if (enable_amx()) found.push_back(kernels_avx512 + 1);
    found.push_back(kernels_avx512);
  }
  if (avx2) found.push_back(kernels_avx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(kernels_neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(kernels_neon);  // every Mac with an Arm processor has the dot product
#endif
  found.push_back(kernels_portable);
#ifdef SHARDLINE_HAS_EMULATION
  if (avx2) found.insert(found.end(), {kernels_avx512_emulated, kernels_avx512_emulated + 1});
#endif
  return found;
}

}  // namespace shardline
