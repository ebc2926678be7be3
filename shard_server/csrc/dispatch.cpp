#include "kernels.h"

namespace shardline {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_avx512_emulated;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    found.push_back(&kernels_avx512);
  if (avx2) found.push_back(&kernels_avx2);
#endif
  found.push_back(&kernels_portable);
#ifdef SHARDLINE_HAS_EMULATION
  if (avx2) found.push_back(&kernels_avx512_emulated);
#endif
  return found;
}

}  // namespace shardline
