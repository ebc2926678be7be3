// The minimum memory traffic and arithmetic of each kernel call. The profile compares them with the
// time that the call took.
#pragma once

#include <string>

#include "kernels.h"

namespace shardline {

struct Work {
  double bytes = 0;  // bytes of weights and cache; activations count as free
  double integers = 0, shorts = 0, floats = 0;  // multiply-adds in int8, int16 and float32
  double tiles = 0;                             // int8 multiply-adds on AMX
};

Work work_of(const Linear&, int rows, bool amx);
Work work_of(const Moe&, int rows, bool amx);
Work work_of(const Attention&, int rows, bool amx);
Work work_of(const FullAttention&, int rows, bool amx);
Work work_of(const HeadLinear&, int rows, bool amx);
Work work_of(const Scan&, int rows, bool amx);
Work work_of(const ShortConv&, int rows, bool amx);
// The other kernels touch little besides activations.
Work work_of(const auto&, int, bool) { return {}; }

// The name in the profile, such as "linear 960 to 2560".
std::string name_of(const Linear&);

}  // namespace shardline
