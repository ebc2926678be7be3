// The Python bindings of the kernels. Only the addresses of arrays are kept, and nothing here
// checks their types or shapes. ops/cpu must pass the right ones, and keep them alive.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "program.h"
#include "shared_group.h"

using namespace shardline;

namespace {

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run " + name);
}

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

// Runs one kernel now, outside any recording.
template <class Op>
void run_once(Device& device, const std::string& name,
              void (*Kernels::*kernel)(ThreadPool&, const Op&, int), const Op& op, int rows) {
  nb::gil_scoped_release released;
  Program program(device);
  program.add(name, kernel, op);
  program.run(rows);
}

void bind_device(nb::module_& m) {
  nb::class_<Device>(m, "Device")
      .def("__init__",
           [](Device* self, const std::string& isa, int threads,
              const std::vector<std::vector<int>>& nodes) {
             new (self) Device(find_kernels(isa), threads, nodes);
           })
      .def_prop_ro("panel_width", [](const Device& d) { return d.kernels.panel_width; })
      .def_prop_ro("has_int16_dot", [](const Device& d) { return d.kernels.has_int16_dot; })
      .def_prop_ro("has_amx", [](const Device& d) { return d.kernels.has_amx; })
      .def_prop_ro("sums_per_lane", [](const Device& d) { return d.kernels.sums_per_lane; })
      .def_prop_ro("threads", [](const Device& d) { return d.pool.size(); })
      .def_prop_ro("progress", [](const Device& d) { return d.progress.load(); })
      .def("start_profile", [](Device& d) { d.costs.emplace(); })
      .def("end_profile",
           [](Device& d) {
             nb::dict costs;
             for (const auto& [name, c] : d.costs.value())
               costs[name.c_str()] = nb::make_tuple(
                   c.seconds, c.work.bytes, c.work.integers, c.work.shorts, c.work.floats,
                   c.work.tiles, c.seconds - c.jobs.seconds, c.jobs.count, c.jobs.tasks);
             d.costs.reset();
             return costs;
           })
      .def("probe",
           [](Device& d, Probe::Kind kind, Array memory, int streams, int tasks) {
             run_once(d, "probe", &Kernels::probe, Probe{kind, data<uint8_t>(memory), streams},
                      tasks);
           })
      .def("pack_int16",
           [](Device& d, Array weights, Array panels) {
             const PackInt16 op{data<uint16_t>(weights), data<uint8_t>(panels),
                                2 * size(weights, 1)};
             run_once(d, "pack", &Kernels::pack_int16, op, size(panels, 0));
           })
      .def("quantize",
           [](Device& d, Array weights, Array smoothing, Array codes, Array sub_scales,
              Array scales) {
             const Quantize op{data<float>(weights),     data<float>(smoothing),
                               size(weights, 1),         data<uint32_t>(codes),
                               data<int8_t>(sub_scales), data<float>(scales)};
             run_once(d, "quantize", &Kernels::quantize, op, size(weights, 0));
           })
      .def("sample",
           [](Device& d, Array logits, int vocab, Array slots, Array positions, Array settings,
              Array history, Array bias_starts, Array bias_ids, Array bias_values, Array mask_of,
              Array masks, Array tokens, Array logprobs, Array top_ids, Array top_logprobs) {
             const Sample op{
                 data<float>(logits),     size(logits, 1),           vocab,
                 data<int32_t>(slots),    data<int32_t>(positions),  data<Sampling>(settings),
                 data<int32_t>(history),  size(history, 1),          data<int32_t>(bias_starts),
                 data<int32_t>(bias_ids), data<float>(bias_values),  data<int32_t>(mask_of),
                 data<uint32_t>(masks),   data<int32_t>(tokens),     data<float>(logprobs),
                 data<int32_t>(top_ids),  data<float>(top_logprobs), size(top_ids, 1)};
             run_once(d, "sample", &Kernels::sample, op, size(logits, 0));
           });
}

// Each method but `run` only records a call.
void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("run", &Program::run, ReleaseGil())
      .def("all_reduce",
           [](Program& p, SharedGroup& group, Array x, bool exact) {
             p.add("all_reduce", [&group, at = data<float>(x), width = x.shape(1),
                                  exact](int rows) { group.all_reduce(at, rows * width, exact); });
           })
      .def("linear", [](Program& p, const FusedMatrix& weight, Array x,
                        Array out) { p.add(Linear{weight, data<float>(x), data<float>(out), {}}); })
      .def("head_linear",
           [](Program& p, const std::vector<FusedMatrix>& weights, Array x, MaybeArray appended,
              Array out, Array by_head, int kept) {
             p.add("head_linear", &Kernels::head_linear,
                   HeadLinear{weights, data<float>(x), data<float>(appended), data<float>(out),
                              data<float>(by_head), kept, appended ? size(*appended, 1) : 0});
           })
      .def("moe",
           [](Program& p, const std::vector<FusedMatrix>& up, const std::vector<FusedMatrix>& down,
              Array x, Array logits, Array out, Activation activation, bool sigmoid,
              bool renormalize, MaybeArray score_correction_bias, MaybeArray scales, int groups,
              int top_groups, bool gated, Array ids, Array weights, Array sorted_rows,
              Array gate_up, Array activated) {
             p.add("experts", &Kernels::moe,
                   Moe{up,
                       down,
                       data<float>(x),
                       data<float>(logits),
                       data<float>(out),
                       size(x, 1),
                       down[0][0].inputs,
                       size(ids, 1),
                       activation,
                       sigmoid,
                       renormalize,
                       data<float>(score_correction_bias),
                       data<float>(scales),
                       groups,
                       top_groups,
                       gated,
                       data<int32_t>(ids),
                       data<float>(weights),
                       data<float>(sorted_rows),
                       data<float>(gate_up),
                       data<float>(activated)});
           })
      .def("lora",
           [](Program& p, Array y, MaybeArray x, MaybeArray ids, int inputs, int first_id,
              int layer, int first_module, std::vector<int> edges, Array pool, Array table,
              Array slot_adapters, Array slots, Array adapter_weights, Array scalings) {
             const int num_slices = edges.size() - 1;
             edges.resize(kMaxSlices + 1);
             p.add("lora", &Kernels::lora,
                   Lora{data<float>(y),
                        data<float>(x),
                        data<int32_t>(ids),
                        stride(y),
                        inputs,
                        first_id,
                        layer,
                        first_module,
                        size(table, 1),
                        num_slices,
                        {edges[0], edges[1], edges[2], edges[3], edges[4], edges[5]},
                        pool.data(),
                        data<int32_t>(table),
                        data<int32_t>(slot_adapters),
                        data<int32_t>(slots),
                        data<float>(adapter_weights),
                        data<float>(scalings)});
           })
      .def("embed",
           [](Program& p, const Matrix& table, Array ids, int first_id, float scale, Array out) {
             p.add("embed", &Kernels::embed,
                   Embed{table, data<int32_t>(ids), first_id, scale, data<float>(out)});
           })
      .def("add",
           [](Program& p, Array x, Array y) {
             p.add("add", &Kernels::add, Add{data<float>(x), data<float>(y), size(x, 1)});
           })
      .def("put_rows",
           [](Program& p, Array x, Array source, Array index, bool add) {
             p.add("put_rows", &Kernels::put_rows,
                   PutRows{data<float>(x), data<float>(source), data<int32_t>(index), size(x, 1),
                           stride(source), add});
           })
      .def("clamp",
           [](Program& p, Array x, Array low, Array high) {
             p.add("clamp", &Kernels::clamp,
                   Clamp{data<float>(x), data<float>(low), data<float>(high), size(x, 1)});
           })
      .def("scale",
           [](Program& p, Array x, float factor) {
             p.add("scale", &Kernels::scale, Scale{data<float>(x), size(x, 1), factor});
           })
      .def("soft_cap",
           [](Program& p, Array x, float cap) {
             p.add("soft_cap", &Kernels::soft_cap, SoftCap{data<float>(x), size(x, 1), cap});
           })
      .def("mean_squares",
           [](Program& p, Array qkv, Array out, int query_width, int key_start, int key_width,
              float query_scale, float key_scale) {
             p.add("squares", &Kernels::mean_squares,
                   MeanSquares{data<float>(qkv), data<float>(out), stride(qkv), query_width,
                               key_start, key_width, query_scale, key_scale});
           })
      .def("qk_norm",
           [](Program& p, Array qkv, Array weight, MaybeArray means, int query_heads, int head_size,
              float eps) {
             p.add("head_norm", &Kernels::qk_norm,
                   QkNorm{data<float>(qkv), data<float>(weight), data<float>(means), stride(qkv),
                          size(weight, 0) / head_size, query_heads, head_size, eps});
           })
      .def("hadamard",
           [](Program& p, Array x, int matrix_size) {
             p.add("hadamard", &Kernels::hadamard,
                   Hadamard{data<float>(x), stride(x), size(x, 1), matrix_size});
           })
      .def("add_norm",
           [](Program& p, Array residual, MaybeArray delta, Array weight, MaybeArray bias,
              Array out, float eps, bool layer_norm) {
             p.add(
                 "add_norm", &Kernels::add_norm,
                 AddNorm{data<float>(residual), data<float>(delta), data<float>(weight),
                         data<float>(bias), data<float>(out), size(residual, 1), eps, layer_norm});
           })
      .def("activate",
           [](Program& p, Array x, MaybeArray up, Array out, Activation kind, MaybeArray gain) {
             p.add("activate", &Kernels::activate,
                   Activate{data<float>(x), data<float>(up), stride(x), up ? stride(*up) : 0,
                            data<float>(out), size(out, 1), kind, data<float>(gain),
                            size(x, 1) == 1});
           })
      .def("rope",
           [](Program& p, Array x, int heads, int head_size, Array positions, Array table) {
             p.add("rope", &Kernels::rope,
                   Rope{data<float>(x), stride(x), heads, head_size, size(table, 1) / 2,
                        data<int32_t>(positions), data<float>(table)});
           })
      .def("short_conv",
           [](Program& p, Array x, Array out, Array weight, MaybeArray bias, Array states,
              Array state_in, Array state_out, bool gated) {
             p.add(
                 "short_conv", &Kernels::short_conv,
                 ShortConv{data<float>(x), data<float>(out), data<float>(weight), data<float>(bias),
                           data<float>(states), data<int32_t>(state_in), data<int32_t>(state_out),
                           stride(x), size(weight, 1), size(weight, 0), gated});
           })
      .def("scan",
           [](Program& p, Array qkv, Array gates, Array out, Array states, Array state_in,
              Array state_out, int key_heads, int key_size, int value_size, Array decay_rates,
              Array step_bias, MaybeArray skip, float min_step, float max_step) {
             p.add("scan", &Kernels::scan,
                   Scan{data<float>(qkv), data<float>(gates), stride(gates), data<float>(out),
                        data<float>(states), data<int32_t>(state_in), data<int32_t>(state_out),
                        size(decay_rates, 0), key_heads, key_size, value_size,
                        data<float>(decay_rates), data<float>(step_bias), data<float>(skip),
                        min_step, max_step});
           })
      .def("full_attention",
           [](Program& p, Array qkv, Array out, Array segments, int heads, int kv_heads,
              int head_size, int queries_per_kv, int skipped, float scale, MaybeArray bias,
              bool exact) {
             p.add("full_attention", &Kernels::full_attention,
                   FullAttention{data<float>(qkv), stride(qkv), data<float>(out),
                                 data<int32_t>(segments), heads, kv_heads, head_size,
                                 queries_per_kv, skipped, scale, data<float>(bias),
                                 bias ? size(*bias, 1) / 2 : 0, exact});
           })
      .def("attention",
           [](Program& p, Array qkv, Array out, Array kv_cache, KvType kv_type, Array positions,
              Array slots, Array block_tables, int heads, int kv_heads, int head_size,
              int queries_per_kv, int skipped, float scale, float cap, int window, MaybeArray sinks,
              MaybeArray slopes, MaybeArray kv_scales, int latent, bool stores, float boost,
              int boost_period, Array last_keys) {
             p.add(Attention{data<float>(qkv),
                             stride(qkv),
                             data<float>(out),
                             kv_cache.data(),
                             size_t(kv_cache.stride(0)),
                             kv_type,
                             data<int32_t>(positions),
                             data<int32_t>(slots),
                             data<int32_t>(last_keys),
                             data<int32_t>(block_tables),
                             stride(block_tables),
                             heads,
                             kv_heads,
                             head_size,
                             queries_per_kv,
                             skipped,
                             scale,
                             cap,
                             window,
                             data<float>(sinks),
                             data<float>(slopes),
                             data<float>(kv_scales),
                             latent,
                             stores,
                             boost,
                             boost_period,
                             {}});
           });
}

void bind_group(nb::module_& m) {
  nb::exception<GroupAborted>(m, "GroupAborted");
  nb::class_<SharedGroup>(m, "SharedGroup")
      .def_static("bytes_for", &SharedGroup::bytes_for)
      .def(
          "__init__",
          [](SharedGroup* self, Array memory, int rank, int size, Storage partial_storage) {
            new (self) SharedGroup(memory.data(), rank, size, partial_storage);
          },
          nb::keep_alive<1, 2>())
      .def(
          "all_reduce",
          [](SharedGroup& g, const Array& x, bool exact) {
            g.all_reduce(data<float>(x), x.size(), exact);
          },
          ReleaseGil())
      .def(
          "gather",
          [](SharedGroup& g, const Array& x, const std::vector<int>& widths, const Array& out) {
            g.gather(data<float>(x), size(x, 0), widths, data<float>(out));
          },
          ReleaseGil())
      .def(
          "broadcast", [](SharedGroup& g, const Array& x) { g.broadcast(x.data(), x.nbytes()); },
          ReleaseGil())
      .def("abort", &SharedGroup::abort);
}

}  // namespace

NB_MODULE(_kernels, m) {
  m.attr("BLOCK_SIZE") = kKvBlockSize;
  m.attr("ADAPTER_LIMITS") =
      nb::make_tuple(kMaxAdaptersPerSequence, kMaxRank, kMaxXloraExperts, kMaxSlices);
  m.attr("SCAN_STRIP") = kScanStrip;
  m.attr("SAMPLING_BYTES") = sizeof(Sampling);
  m.attr("PROBE_SIZE") = kProbeSize;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("clamped_silu", Activation::clamped_silu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<KvType>(m, "KvType")
      .value("float32", KvType::float32)
      .value("float16", KvType::float16)
      .value("fp8_e4m3fn", KvType::fp8_e4m3fn)
      .value("fp8_e5m2", KvType::fp8_e5m2)
      .value("int16", KvType::int16)
      .value("int8", KvType::int8)
      .value("int4", KvType::int4);
  nb::enum_<Probe::Kind>(m, "Probe")
      .value("read", Probe::read)
      .value("integers", Probe::integers)
      .value("shorts", Probe::shorts)
      .value("floats", Probe::floats)
      .value("tiles", Probe::tiles);
  bind_matrix(m);
  bind_device(m);
  bind_program(m);
  bind_group(m);
}
