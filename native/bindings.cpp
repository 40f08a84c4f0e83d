#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "hardware.h"
#include "runner.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace headway;

namespace {

using Ids = std::vector<int>;
using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void pack(Model& model, int matrix, int first, bool up_half, const ByteRows& rows, Format format) {
  require(rows.shape(0) < 1 << 30 && rows.shape(1) < 1 << 27, "the rows are too large");
  const nb::gil_scoped_release release;
  model.pack(matrix, first, up_half, rows.data(), format, static_cast<int>(rows.shape(0)),
             static_cast<int>(rows.shape(1) * 8 / bits_of(format)));
}

void make_draw(Draw* draw, Sampling sampling, double uniform, Ids banned, Ids history,
               int prompt_length, const nb::bytes& allowed) {
  const auto* bits = static_cast<const uint8_t*>(allowed.data());
  new (draw) Draw{std::move(sampling), uniform,       std::move(banned),
                  std::move(history),  prompt_length, {bits, bits + allowed.size()}};
}

nb::list step(Runner& runner, const std::vector<Chunk>& chunks) {
  std::vector<Output> outputs;
  {
    const nb::gil_scoped_release release;
    outputs = runner.step(chunks);
  }
  nb::list results;
  for (const Output& output : outputs) {
    results.append(nb::make_tuple(output.token, output.logprob, output.top));
  }
  return results;
}

nb::bytes last_logits(const Runner& runner) {
  const std::vector<float> logits = runner.last_logits();
  return nb::bytes(logits.data(), logits.size() * sizeof(float));
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);
  m.def("instruction_sets", instruction_sets);
  m.def("measure_hardware", measure_hardware);
  m.attr("TILE_TOKENS") = kTileTokens;
  m.attr("LOGIT_ROWS") = Runner::kLogitRows;

  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4);

  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("silu_gate", Epilogue::silu_gate)
      .value("gelu_gate", Epilogue::gelu_gate);

  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, int, float, float, float, float, float,
                    std::vector<std::pair<int, float>>>());
  nb::class_<Draw>(m, "Draw").def("__init__", make_draw);
  nb::class_<Chunk>(m, "Chunk")
      .def(nb::init<Ids, int, Ids, Ids, std::optional<Draw>, int, Ids, int, int,
                    std::vector<std::pair<int, int>>>(),
           "tokens"_a, "start"_a, "pages"_a, "targets"_a, "draw"_a.none(), "top_logprobs"_a,
           "window_pages"_a, "window_start"_a, "slot"_a, "snapshots"_a);

  nb::class_<Model>(m, "Model")
      .def(nb::init<const std::string&, int, int, int, int>())
      .def("add_buffer", &Model::add_buffer)
      .def("add_matrix", &Model::add_matrix)
      .def("add_rotary", &Model::add_rotary)
      .def("pack", pack)
      .def("embed", &Model::embed)
      .def("norm", &Model::norm)
      .def("linear", &Model::linear)
      .def("attention", &Model::attention)
      .def("convolution", &Model::convolution)
      .def("delta_rule", &Model::delta_rule)
      .def("experts", &Model::experts)
      .def("select", &Model::select)
      .def("sample", &Model::sample)
      .def_prop_ro("weight_bytes", &Model::weight_bytes);

  nb::class_<Runner>(m, "Runner")
      .def(nb::init<Model&, std::array<int, kKinds>, int, bool>(), nb::keep_alive<1, 2>())
      .def("copy_slot", &Runner::copy_slot)
      .def("release", &Runner::release)
      .def("step", step)
      .def("last_logits", last_logits)
      .def("take_profile", &Runner::take_profile);
}
