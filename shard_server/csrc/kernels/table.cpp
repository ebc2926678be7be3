// Fills in the kernel table. CMake compiles this file once for each instruction set. The headers
// keep everything in an unnamed namespace, so that the linker cannot substitute one set's code for
// another's.
#include "all_reduce.h"
#include "attention.h"
#include "embed.h"
#include "full_attention.h"
#include "hadamard.h"
#include "head_linear.h"
#include "lora.h"
#include "matmul.h"
#include "moe.h"
#include "probe.h"
#include "qkv.h"
#include "quantize_weights.h"
#include "rowwise.h"
#include "sample.h"
#include "scan.h"
#include "short_conv.h"

namespace shardline {

namespace {

template <bool Amx>
constexpr Kernels kKernels = {
    .name = Amx ? ISA_NAME "_amx" : ISA_NAME,
    .panel_width = kPanel,
    .has_int16_dot = kHasInt16Dot,
    .has_amx = Amx,
    .sums_per_lane = kSumsPerLane,
    .linear = linear<Amx>,
    .head_linear = head_linear<Amx>,
    .moe = moe<Amx>,
    .lora = lora,
    .embed = embed,
    .add_norm = add_norm,
    .add = add,
    .put_rows = put_rows,
    .clamp = clamp_rows,
    .scale = scale_rows,
    .activate = activate,
    .soft_cap = soft_cap,
    .mean_squares = mean_squares,
    .qk_norm = qk_norm,
    .rope = rope,
    .hadamard = hadamard,
    .attention = attention,
    .full_attention = full_attention,
    .short_conv = short_conv,
    .scan = scan,
    .sample = sample,
    .quantize = quantize,
    .pack_int16 = pack_int16,
    .probe = probe,
    .write_partial = write_partial,
    .add_partial = add_partial,
};

}  // namespace

// CMakeLists.txt defines TABLE as kernels_<instruction set>, such as kernels_avx2.
// It is data, as any code in this file may use instructions that the processor lacks.
extern const Kernels TABLE[];
#if defined(ISA_AVX512)
constinit const Kernels TABLE[] = {kKernels<false>, kKernels<true>};
#else
constinit const Kernels TABLE[] = {kKernels<false>};
#endif

}  // namespace shardline
