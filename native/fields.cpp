#include "fields.h"

#include "model.h"

namespace headway {
namespace {

void require_field(bool condition, const std::string& name, const std::string& problem) {
  if (!condition) throw std::invalid_argument("the field " + name + " " + problem);
}

}  // namespace

bool Fields::has(const std::string& name) const {
  const auto part = unread_.lower_bound(name + ".");
  return unread_.contains(name) || (part != unread_.end() && part->first.starts_with(name + "."));
}

void Fields::require_all_read() const {
  if (!unread_.empty()) require_field(false, unread_.begin()->first, "is not implemented");
}

template <class T>
T Fields::take(const std::string& name) {
  auto node = unread_.extract(name);
  require_field(!node.empty(), name, "is missing");
  require_field(std::holds_alternative<T>(node.mapped()), name, "has the wrong type");
  return std::get<T>(std::move(node.mapped()));
}

double Fields::scalar(const std::string& name) {
  const auto values = take<std::vector<double>>(name);
  require_field(values.size() == 1, name, "is not one number");
  return values[0];
}

std::string Fields::text(const std::string& name) { return take<std::string>(name); }

float Fields::number(const std::string& name) { return static_cast<float>(scalar(name)); }

int Fields::integer(const std::string& name) {
  const double value = scalar(name);
  const bool in_range = value >= 0 && value <= 1 << 30;
  require_field(in_range && value == std::floor(value), name, "is out of range");
  return static_cast<int>(value);
}

std::vector<float> Fields::floats(const std::string& name) {
  const auto values = take<std::vector<double>>(name);
  return {values.begin(), values.end()};
}

std::vector<float> Fields::padded_floats(const std::string& name, int count) {
  std::vector<float> values = floats(name);
  require_field(std::ssize(values) == count, name, "has the wrong size");
  values.resize(round_up(count, kRowAlignment));
  return values;
}

std::vector<float> Fields::optional_floats(const std::string& name, int count) {
  return has(name) ? padded_floats(name, count) : std::vector<float>();
}

Activation Fields::activation(const std::string& name) {
  static const std::map<std::string, Activation> known = {
      {"identity", Activation::identity}, {"sigmoid", Activation::sigmoid},
      {"tanh", Activation::tanh},         {"exact_gelu", Activation::exact_gelu},
      {"silu", Activation::silu},         {"gelu", Activation::gelu},
      {"relu2", Activation::relu2},       {"clamped_swiglu", Activation::clamped_swiglu}};
  const std::string value = text(name);
  require_field(known.contains(value), name, "= " + value + " is not implemented");
  return known.at(value);
}

Buffer Fields::buffer(const std::string& name) {
  const int width = integer(name + ".width");
  return model_.buffer(text(name + ".name"), width);
}

View Fields::view(const std::string& name) {
  const View view{.buffer = buffer(name + ".buffer"),
                  .start = integer(name + ".start"),
                  .heads = integer(name + ".heads"),
                  .head_dim = integer(name + ".head_dim"),
                  .stride = integer(name + ".stride")};
  require_field(view.heads > 0 && view.head_dim > 0, name, "is empty");
  require_field(view.stride >= view.head_dim, name, "has heads that overlap");
  const int64_t last_head = view.start + int64_t{view.heads - 1} * view.stride;
  require_field(last_head + view.head_dim <= view.buffer.width, name, "does not fit its buffer");
  return view;
}

Matrix Fields::matrix(const std::string& name) {
  return model_.weights().use(integer(name + ".index"));
}

// A gated matrix's biases are the gate's followed by the up's.
BiasedMatrix Fields::biased_matrix(const std::string& name) {
  BiasedMatrix read{matrix(name), {}};
  if (!has(name + ".biases")) return read;
  const std::vector<float> biases = floats(name + ".biases");
  const int count = read.gated ? 2 * read.outputs : read.outputs;
  require(std::ssize(biases) == count, "the biases do not fit the matrix");
  read.biases.resize(read.panels() * read.panel);
  for (int i = 0; i < count; ++i) {
    read.biases[read.packed_column(i % read.outputs, i >= read.outputs)] = biases[i];
  }
  return read;
}

Rotary Fields::rotary(const std::string& name) {
  const auto frequencies = optional(name + ".frequencies", &Fields::floats);
  const auto axes = optional(name + ".axes", &Fields::floats).value_or(std::vector<float>());
  return model_.rotary({frequencies.value_or(std::vector<float>()),
                        number(name + ".scale"),
                        {axes.begin(), axes.end()}});
}

}  // namespace headway
