// The Python bindings of matrix.h.
#include "bindings.h"
#include "matrix.h"

namespace shardline {

void bind_matrix(nb::module_& m) {
  m.attr("DENSE_BLOCK") = kDenseBlock;
  nb::enum_<Storage>(m, "Storage")
      .value("f32", Storage::f32)
      .value("f16", Storage::f16)
      .value("bf16", Storage::bf16)
      .value("rotated", Storage::rotated)
      .value("bf16_blocks", Storage::bf16_blocks)
      .value("u4", Storage::u4)
      .value("u5", Storage::u5)
      .value("u8", Storage::u8)
      .value("q2_k", Storage::q2_k)
      .value("q3_k", Storage::q3_k)
      .value("q4_k", Storage::q4_k)
      .value("q5_k", Storage::q5_k)
      .value("q6_k", Storage::q6_k)
      .value("mxfp4", Storage::mxfp4)
      .value("nvfp4", Storage::nvfp4)
      .value("iq4", Storage::iq4)
      .value("dense_i16", Storage::dense_i16)
      .value("dense_i8", Storage::dense_i8)
      .value("e4m3", Storage::e4m3);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Array bytes, Storage storage, int outputs, int inputs, int depth,
              int group_size, int activation_block, float zero_step, float global_scale,
              MaybeArray gather, MaybeArray bias, MaybeArray scales, int first_group_size,
              MaybeArray small_starts, MaybeArray small_weights, MaybeArray gain) {
             new (self) Matrix{data<uint8_t>(bytes),
                               storage,
                               outputs,
                               inputs,
                               depth,
                               group_size,
                               activation_block,
                               zero_step,
                               global_scale,
                               data<int32_t>(gather),
                               data<float>(bias),
                               data<float>(scales),
                               first_group_size,
                               data<int64_t>(small_starts),
                               data<uint32_t>(small_weights),
                               data<float>(gain)};
           });
}

}  // namespace shardline
