// Compiled once per instruction set. The headers keep everything in an unnamed namespace, so that
// the linker cannot hand one set's code to another.
#include "adapt.h"
#include "attention.h"
#include "embed.h"
#include "experts.h"
#include "heads.h"
#include "parts.h"
#include "probe.h"
#include "products.h"
#include "quantize.h"
#include "rowwise.h"
#include "sample.h"
#include "short_conv.h"

namespace shardline {

extern const Kernels TABLE;
const Kernels TABLE = {
    .name = ISA_NAME,
    .panel = kPanel,
    .shorts = kShorts,
    .linear = linear,
    .experts = experts,
    .adapt = adapt,
    .embed = embed,
    .add_norm = add_norm,
    .add = add,
    .activate = activate,
    .soft_cap = soft_cap,
    .squares = squares,
    .head_norm = head_norm,
    .rope = rope,
    .hadamard = hadamard,
    .attention = attention,
    .short_conv = short_conv,
    .sample = sample,
    .quantize = quantize,
    .probe = probe,
    .write_part = write_part,
    .add_part = add_part,
};

}  // namespace shardline
