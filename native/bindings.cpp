#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "encoder.h"
#include "hardware.h"
#include "model_bindings.h"
#include "runner.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace headway;

namespace {

using Ids = std::vector<int>;

void make_step(StepInput* step, std::vector<Ids> table_changes, Ids slots, Ids starts, Ids ends,
               Ids tokens, std::vector<Ids> snapshots, Ids output_rows, Ids targets,
               Ids top_logprobs, const std::vector<std::pair<int, nb::bytes>>& masks, Ids guesses) {
  new (step) StepInput{std::move(table_changes), std::move(slots),
                       std::move(starts),        std::move(ends),
                       std::move(tokens),        std::move(snapshots),
                       std::move(output_rows),   std::move(targets),
                       std::move(top_logprobs),  {},
                       std::move(guesses)};
  for (const auto& [output, mask] : masks) {
    const auto* bits = static_cast<const uint8_t*>(mask.data());
    step->masks.emplace_back(output, std::vector(bits, bits + mask.size()));
  }
}

nb::list step(Runner& runner, const StepInput& input) {
  std::vector<Output> outputs;
  {
    const nb::gil_scoped_release release;
    outputs = runner.step(input);
  }
  nb::list results;
  for (const Output& output : outputs) {
    results.append(nb::make_tuple(output.token, output.logprob, output.top));
  }
  return results;
}

nb::bytes as_bytes(const std::vector<float>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(float));
}

nb::bytes last_logits(const Runner& runner) { return as_bytes(runner.last_logits()); }

nb::bytes last_hidden(Runner& runner) {
  const HiddenStates& hidden = runner.hidden_states();
  std::vector<float> rows;
  for (int row = 0; row < hidden.rows; ++row) {
    rows.insert(rows.end(), hidden.last[row], hidden.last[row] + hidden.width);
  }
  return as_bytes(rows);
}

void give_hidden(Runner& runner,
                 const nb::ndarray<const float, nb::c_contig, nb::device::cpu>& rows) {
  runner.hidden_states().given.assign(rows.data(), rows.data() + rows.size());
}

void keep_every_row(Runner& runner, bool keep) { runner.hidden_states().keeps_every_row = keep; }

template <class Runs>
std::map<std::string, double> take_profile(Runs& runner, bool enabled) {
  return runner.profile().take_totals(enabled);
}

nb::list take_trace(Runner& runner, int threads) {
  nb::list stages;
  for (const auto& [name, seconds, jobs] : runner.profile().take_trace(threads)) {
    stages.append(nb::make_tuple(name, seconds, jobs));
  }
  return stages;
}

void start_encoding(Encoder& encoder, Ids tokens, Ids segments, Ids lengths, Ids unpooled) {
  encoder.start({std::move(tokens), std::move(segments), std::move(lengths), std::move(unpooled)});
}

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T>
std::vector<T> copy_of(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

void start_image(Encoder& encoder, const Array<uint8_t>& pixels, int height, int width) {
  encoder.start_image(copy_of(pixels), height, width);
}

void add_images(StepInput& step, Ids rows, const Array<float>& values, Ids coordinates, Ids ends,
                Ids two_way_groups) {
  step.images = {std::move(rows), copy_of(values), std::move(coordinates), std::move(ends),
                 std::move(two_way_groups)};
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);
  m.def("instruction_sets", instruction_sets);
  m.def("measure_hardware", measure_hardware);
  m.def("measure_hardware", [](const std::string& instruction_set, int threads) {
    return measure_hardware(instruction_set, anywhere(threads));
  });
  m.attr("TILE_TOKENS") = kTileTokens;
  m.attr("LOGIT_ROWS") = Runner::kLogitRows;

  bind_model(m);

  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, int, float, float, float, float, float,
                    std::vector<std::pair<int, float>>, uint64_t, int, int, Ids>());
  nb::class_<StepInput>(m, "StepInput").def("__init__", make_step).def("add_images", add_images);

  nb::class_<Runner>(m, "Runner")
      .def(nb::init<Model&, Ids, int, bool, bool>(), nb::keep_alive<1, 2>())
      .def("copy_page", &Runner::copy_page)
      .def("release_page", &Runner::release_page)
      .def("assign", &Runner::assign)
      .def("step", step)
      .def("keep_every_row", keep_every_row)
      .def("last_hidden", last_hidden)
      .def("give_hidden", give_hidden)
      .def("last_logits", last_logits)
      .def("take_profile", take_profile<Runner>)
      .def("take_trace", take_trace);

  nb::class_<Encoder>(m, "Encoder")
      .def(nb::init<Model&>(), nb::keep_alive<1, 2>())
      .def("start", start_encoding)
      .def("start_image", start_image)
      .def("advance_stages", &Encoder::advance_stages, nb::call_guard<nb::gil_scoped_release>())
      .def("advance", &Encoder::advance, nb::call_guard<nb::gil_scoped_release>())
      .def("result", [](const Encoder& encoder) { return as_bytes(encoder.result()); })
      .def("take_profile", take_profile<Encoder>);
}
