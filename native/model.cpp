#include "model.h"

namespace headway {
namespace {

constexpr int kMaxWidth = 1 << 22;

// Sixteen outputs share a cache line of a panel, so they are packed by one thread.
constexpr int kPackRows = 16;

bool is_width(int width) { return width > 0 && width <= kMaxWidth; }

bool is_small(int64_t size) { return size > 0 && size <= 1024; }

std::vector<float> padded(std::vector<float> values) {
  values.resize(round_up<size_t>(values.size(), kRowAlignment));
  return values;
}

int packed_column(const Matrix& matrix, int output, bool up_half) {
  const int width = matrix.outputs_per_panel();
  return output / width * matrix.panel + up_half * width + output % width;
}

}  // namespace

Model::Model(const std::string& instruction_set, int threads, int kv_heads, int head_dim,
             int window)
    : kernels_(kernels_for(instruction_set)),
      pool_(threads),
      kv_shapes_{{{.heads = kv_heads, .head_dim = head_dim},
                  {.heads = kv_heads, .head_dim = head_dim, .window = window}}} {
  require(is_small(kv_heads) && is_small(head_dim),
          "KV heads and their size must be from 1 to 1024");
  require(window >= 0, "the window is negative");
}

int Model::add_buffer(int width) {
  require(is_width(width) && !complete_, "a buffer's width is out of range, or it comes too late");
  widths_.push_back(width);
  return static_cast<int>(widths_.size()) - 1;
}

int Model::add_matrix(int outputs, int inputs, Format format, bool gated) {
  require(is_width(outputs) && is_width(inputs), "a matrix's shape is out of range");
  Matrix matrix(outputs, inputs, format, gated, kernels_.panel);
  matrix.data = arena_.allocate(matrix.bytes());
  matrices_.push_back(matrix);
  return static_cast<int>(matrices_.size()) - 1;
}

int Model::add_rotary(std::vector<float> frequencies, float scale) {
  require(!complete_, "the program is already complete");
  require(2 * frequencies.size() <= static_cast<size_t>(kv_shapes_[kFull].head_dim),
          "there are more rotary dimensions than a head has");
  rotaries_.push_back({std::move(frequencies), scale});
  return static_cast<int>(rotaries_.size()) - 1;
}

void Model::pack(int index, int first, bool up_half, const void* rows, Format format, int count,
                 int inputs) {
  const Matrix& matrix = matrix_at(index);
  require(!is_integer(format), "checkpoint rows must be floating point");
  require(matrix.format != Format::f16 || format == Format::f16, "only fp16 is packed as fp16");
  require(inputs == matrix.inputs && first >= 0 && count >= 0 && count <= matrix.outputs - first,
          "the rows do not fit the matrix");
  require(matrix.gated || !up_half, "the matrix has no up half");
  std::vector<float> wide(size_t{1} * pool_.size() * matrix.depth);
  const size_t row_bytes = size_t{1} * inputs * bits_of(format) / 8;
  pool_.for_each(ceil_div(count, kPackRows), [&](int task, int thread) {
    float* row = &wide[size_t{1} * thread * matrix.depth];
    for (int i = task * kPackRows; i < std::min(count, (task + 1) * kPackRows); ++i) {
      std::fill(row + inputs, row + matrix.depth, 0.0f);
      kernels_.widen(static_cast<const std::byte*>(rows) + i * row_bytes, format, inputs, row);
      kernels_.pack(matrix, packed_column(matrix, first + i, up_half), row);
    }
  });
  pool_.rest();
}

void Model::embed(int matrix, int target, float scale) {
  require(matrix_at(matrix).inputs == width_of(target), "the embedding does not fit its buffer");
  use_vocabulary(matrix_at(matrix));
  append(EmbedOp{matrix, target, scale});
}

void Model::norm(int source, int target, std::vector<float> gain, float epsilon, bool accumulate) {
  const int width = width_of(source);
  require(width_of(target) == width && gain.size() == static_cast<size_t>(width),
          "the norm does not fit its buffers");
  append(NormOp{source, target, padded(std::move(gain)), epsilon, accumulate});
}

void Model::linear(int source, int target, int index, const std::vector<float>& bias,
                   Epilogue epilogue) {
  const Matrix& matrix = matrix_at(index);
  require(joins(index, source, target, is_gated(epilogue)),
          "the matrix does not fit its buffers or its epilogue");
  std::vector<float> packed_bias;
  if (!bias.empty()) {
    const int biases = matrix.outputs * (1 + matrix.gated);
    require(bias.size() == static_cast<size_t>(biases), "the bias does not fit the matrix");
    packed_bias.resize(matrix.panels() * matrix.panel);
    for (int i = 0; i < biases; ++i) {
      packed_bias[packed_column(matrix, i % matrix.outputs, i >= matrix.outputs)] = bias[i];
    }
  }
  append(LinearOp{source, target, index, std::move(packed_bias), epilogue});
}

void Model::attention(int source, int target, bool sliding, int query_heads, float scale,
                      int rotary, bool gated, std::vector<float> query_gain,
                      std::vector<float> key_gain, float epsilon) {
  require(!selected_, "attention needs every row, so it cannot follow their selection");
  const Kind kind = sliding ? kWindow : kFull;
  KvCache& shape = kv_shapes_[kind];
  require(shape.layers < 1024 && (!sliding || shape.window), "no such KV layer");
  require(rotary >= 0 && static_cast<size_t>(rotary) < rotaries_.size(), "no such rotary table");
  require(is_small(query_heads) && query_heads % shape.heads == 0,
          "query heads must be a multiple of KV heads");
  require(width_of(source) == (query_heads * (1 + gated) + 2 * shape.heads) * shape.head_dim &&
              width_of(target) == query_heads * shape.head_dim,
          "attention does not fit its buffers");
  require(query_gain.size() == key_gain.size() &&
              (key_gain.empty() || std::ssize(key_gain) == shape.head_dim),
          "the gains do not fit the heads");
  append(AttentionOp{source, target, shape.layers++, query_heads, scale, rotary, kind, gated,
                     padded(std::move(query_gain)), padded(std::move(key_gain)), epsilon});
}

void Model::convolution(int source, int target, const std::vector<float>& weights) {
  const int channels = width_of(target), taps = static_cast<int>(weights.size() / channels);
  require(is_small(taps) && weights.size() % channels == 0 && channels <= width_of(source) &&
              source != target,
          "the convolution does not fit its buffers");
  const size_t stride = round_up(channels, 16);
  std::vector<float> by_tap(taps * stride);
  for (size_t i = 0; i < weights.size(); ++i) by_tap[i % taps * stride + i / taps] = weights[i];
  append(
      ConvolutionOp{source, target, taps, std::move(by_tap), reserve_state((taps - 1) * stride)});
}

void Model::delta_rule(int mixed, int projected, int target, int key_heads, int key_dim,
                       std::vector<float> decay_rate, std::vector<float> step_bias,
                       std::vector<float> gain, float epsilon) {
  require(is_small(key_heads) && is_small(key_dim) && is_small(std::ssize(decay_rate)) &&
              is_small(std::ssize(gain)) && step_bias.size() == decay_rate.size() &&
              decay_rate.size() % key_heads == 0,
          "the delta rule's heads are out of range");
  const DeltaShape shape{key_heads, static_cast<int>(decay_rate.size()), key_dim,
                         static_cast<int>(gain.size())};
  require(width_of(mixed) == shape.channels() && width_of(target) == shape.outputs() &&
              width_of(projected) == shape.channels() + shape.outputs() + 2 * shape.value_heads,
          "the delta rule does not fit its buffers");
  append(DeltaOp{mixed, projected, target, shape, std::move(decay_rate), std::move(step_bias),
                 padded(std::move(gain)), epsilon, reserve_state(shape.state_floats())});
}

void Model::experts(int source, int scores, int gathered, int hidden, int target,
                    std::vector<int> gate_ups, std::vector<int> downs, int active, bool normalise) {
  require(std::ssize(gate_ups) == width_of(scores) && downs.size() == gate_ups.size() &&
              active > 0 && active <= width_of(scores),
          "the experts do not fit their router");
  require(width_of(source) == width_of(gathered) && width_of(source) == width_of(target),
          "the experts do not fit their buffers");
  for (size_t i = 0; i < downs.size(); ++i) {
    require(joins(gate_ups[i], gathered, hidden, true) && joins(downs[i], hidden, gathered, false),
            "an expert does not fit its buffers");
  }
  append(ExpertsOp{source, scores, gathered, hidden, target, std::move(gate_ups), std::move(downs),
                   active, normalise});
}

void Model::select(std::vector<int> buffers) {
  require(!selected_, "rows are selected only once");
  for (int buffer : buffers) width_of(buffer);
  if (auto* last = ops_.empty() ? nullptr : std::get_if<AttentionOp>(&ops_.back())) {
    last->only_outputs = true;
  }
  append(SelectOp{std::move(buffers)});
  selected_ = true;
}

void Model::sample(int source, int matrix) {
  require(selected_, "rows must be selected before sampling");
  require(matrix_at(matrix).inputs == width_of(source), "the output head does not fit its buffer");
  use_vocabulary(matrix_at(matrix));
  append(SampleOp{source, matrix});
  complete_ = true;
}

int Model::width_of(int buffer) const {
  require(buffer >= 0 && static_cast<size_t>(buffer) < widths_.size(), "no such buffer");
  return widths_[buffer];
}

const Matrix& Model::matrix_at(int index) const {
  require(index >= 0 && static_cast<size_t>(index) < matrices_.size(), "no such matrix");
  return matrices_[index];
}

bool Model::joins(int index, int source, int target, bool gated) const {
  const Matrix& matrix = matrix_at(index);
  return matrix.inputs == width_of(source) && matrix.outputs == width_of(target) &&
         matrix.gated == gated;
}

size_t Model::reserve_state(size_t floats) {
  require(!selected_, "a recurrent layer needs every row, so it cannot follow their selection");
  require(slot_floats_ + floats < size_t{1} << 32, "the recurrent state is too large");
  return std::exchange(slot_floats_, slot_floats_ + floats);
}

void Model::use_vocabulary(const Matrix& matrix) {
  require(!matrix.gated && (vocabulary_ == 0 || vocabulary_ == matrix.outputs),
          "the embedding and the output head differ in vocabulary");
  vocabulary_ = matrix.outputs;
}

void Model::append(Op op) {
  require(!complete_, "the program is already complete");
  ops_.push_back(std::move(op));
}

}  // namespace headway
