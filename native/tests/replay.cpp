// Replays calls that tests/native recorded, and prints each output's token and logprob, or an
// encoder's rows. This runs the kernels where Python cannot: under sanitizers, and on an emulated
// CPU.
//
//   replay                        lists the instruction sets
//   replay SET THREADS < script
#include <cstdio>
#include <functional>
#include <iostream>
#include <tuple>

#include "encoder.h"
#include "runner.h"

using namespace headway;

namespace {

// Stands for the next value of the script, whichever type is wanted.
template <class T>
struct Next {
  static T read() {
    std::conditional_t<std::is_enum_v<T> || std::is_same_v<T, uint8_t>, int, T> value;
    require(static_cast<bool>(std::cin >> value), "the script is cut short");
    return static_cast<T>(value);
  }
};

template <class T>
T next() {
  return Next<std::decay_t<T>>::read();
}

template <class T>
struct Next<std::vector<T>> {
  static std::vector<T> read() {
    std::vector<T> items;
    for (int left = next<int>(); left > 0; --left) items.push_back(next<T>());
    return items;
  }
};

template <class T>
struct Next<std::pair<int, T>> {
  static std::pair<int, T> read() {
    next<int>();  // The length that every sequence starts with.
    return {next<int>(), next<T>()};
  }
};

template <>
struct Next<FieldValues> {
  static FieldValues read() {
    FieldValues values;
    for (int left = next<int>(); left > 0; --left) {
      FieldValue& value = values[next<std::string>()];
      const bool is_text = next<bool>();
      value = is_text ? FieldValue(next<std::string>()) : FieldValue(next<std::vector<double>>());
    }
    return values;
  }
};

using Ids = std::vector<int>;

Sampling next_sampling() {
  return {
      next<float>(),    next<int>(),   next<float>(), next<float>(),
      next<float>(),    next<float>(), next<float>(), next<std::vector<std::pair<int, float>>>(),
      next<uint64_t>(), next<int>(),   next<int>(),   next<Ids>()};
}

StepInput next_step() {
  using ByGroup = std::vector<Ids>;
  using Masks = decltype(StepInput::masks);
  return {next<ByGroup>(), next<Ids>(), next<Ids>(), next<Ids>(),   next<Ids>(), next<ByGroup>(),
          next<Ids>(),     next<Ids>(), next<Ids>(), next<Masks>(), next<Ids>()};
}

void assign(Runner& runner) {
  const int slot = next<int>();
  const Sampling sampling = next_sampling();
  runner.assign(slot, sampling, next<Ids>());
}

template <class Owner, class Result, class... Arguments>
std::function<void()> call_of(Owner& owner, Result (Owner::*method)(Arguments...)) {
  return [&owner, method] {
    // Braces fix the order in which the arguments are read.
    std::apply(method, std::tuple<Owner&, std::decay_t<Arguments>...>{
                           owner, next<std::decay_t<Arguments>>()...});
  };
}

template <class T>
struct Array {
  Ids shape = next<Ids>();
  std::vector<T> values = next<std::vector<T>>();
};

Destination next_destination() { return {next<int>(), next<int>(), next<bool>()}; }

void pack(Weights& weights) {
  const Destination to = next_destination();
  const Array<uint8_t> rows;
  weights.pack(to, rows.values, rows.shape[0], next<Format>());
}

void pack_gguf(Weights& weights) {
  const Destination to = next_destination();
  const Array<uint8_t> rows;
  weights.pack_gguf(to, rows.values, rows.shape[0], next<std::string>());
}

void pack_grouped(Weights& weights) {
  const Destination to = next_destination();
  const Array<uint8_t> bytes;
  const Words words{bytes.values.data(), bytes.shape[0], bytes.shape[1], 4 * bytes.shape[1], 4};
  const auto [along_outputs, places, group_size] =
      std::tuple{next<bool>(), next<Ids>(), next<int>()};
  const Array<uint32_t> scales;
  const Array<uint8_t> zero_points;
  weights.pack_grouped(
      to, {words, along_outputs, places, group_size, scales.values, zero_points.values});
}

void encode(Model& model) {
  Encoder encoder{model};
  for (std::string call; std::cin >> call;) {
    if (call == "start") {
      encoder.start({next<Ids>(), next<Ids>(), next<Ids>(), next<Ids>()});
    } else if (call == "start_image") {
      const Array<uint8_t> pixels;
      const int height = next<int>();
      encoder.start_image(pixels.values, height, next<int>());
    } else if (call == "advance_stages") {
      encoder.advance_stages(next<int>());
    } else if (call == "advance") {
      encoder.advance(next<int>());
    } else {
      require(call == "result", "the script has an unknown call");
      for (const float value : encoder.result()) std::printf("%.9g ", value);
      std::puts("");
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 3) {
    for (const std::string& name : instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  std::ios::sync_with_stdio(false);
  Model model{arguments[1], anywhere(std::stoi(arguments[2]))};
  Weights& weights = model.weights();
  const std::map<std::string, std::function<void()>> builders = {
      {"add_matrix", call_of(weights, &Weights::add_matrix)},
      {"add_gguf_matrix", call_of(weights, &Weights::add_gguf_matrix)},
      {"add_grouped_matrix", call_of(weights, &Weights::add_grouped_matrix)},
      {"stack", call_of(weights, &Weights::stack)},
      {"pack", [&] { pack(weights); }},
      {"pack_gguf", [&] { pack_gguf(weights); }},
      {"pack_grouped", [&] { pack_grouped(weights); }},
      {"add_kv_group", call_of(model, &Model::add_kv_group)},
      {"add_op", call_of(model, &Model::add_op)},
  };
  std::string first;
  while (builders.contains(first = next<std::string>())) builders.at(first)();
  if (first == "encoder") {
    encode(model);
    return 0;
  }
  Runner runner{model, next<Ids>(), next<int>(), next<bool>(), next<bool>()};
  ImageRows images;
  for (std::string call; std::cin >> call;) {
    if (call == "assign") {
      assign(runner);
      continue;
    }
    if (call == "add_images") {
      images = {next<Ids>(), Array<float>().values, next<Ids>(), next<Ids>(), next<Ids>()};
      continue;
    }
    require(call == "step", "the script has an unknown call");
    StepInput step = next_step();
    step.images = std::exchange(images, {});
    for (const Output& output : runner.step(step)) {
      std::printf("%d %.9g\n", output.token, output.logprob);
    }
  }
}
