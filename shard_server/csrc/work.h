// The least that each kernel call has to do, to set beside the time that it took.
#pragma once

#include <string>

#include "kernels.h"

namespace shardline {

struct Work {
  double bytes = 0;                             // of weights and cache; activations count as free
  double integers = 0, shorts = 0, floats = 0;  // multiply-adds; of 8, 16 and 32 bits
};

Work work_of(const Linear&, int rows);
Work work_of(const Experts&, int rows);
Work work_of(const Attention&, int rows);
Work work_of(const ShortConv&, int rows);
Work work_of(const auto&, int) { return {}; }

// Such as "linear 960 to 2560".
std::string name_of(const Linear&);

}  // namespace shardline
