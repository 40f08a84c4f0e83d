#include "model.h"

namespace headway {
namespace {

constexpr int kMaxWidth = 1 << 22;

// Sixteen outputs share a cache line of a panel, so they are packed by one thread.
constexpr int kPackRows = 16;

bool is_width(int width) { return width > 0 && width <= kMaxWidth; }

int packed_column(const Matrix& matrix, int output, bool up_half) {
  const int width = matrix.outputs_per_panel();
  return output / width * matrix.panel + up_half * width + output % width;
}

}  // namespace

Model::Model(const std::string& instruction_set, int threads, int kv_layers, int kv_heads,
             int head_dim)
    : kernels_(kernels_for(instruction_set)),
      pool_(threads),
      kv_shape_{.layers = kv_layers, .heads = kv_heads, .head_dim = head_dim} {
  for (int size : {kv_layers, kv_heads, head_dim}) {
    require(size > 0 && size <= 1024, "KV layers, heads and head size must be from 1 to 1024");
  }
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

int Model::add_rotary(std::vector<float> frequencies) {
  require(!complete_, "the program is already complete");
  require(2 * frequencies.size() <= static_cast<size_t>(kv_shape_.head_dim),
          "there are more rotary dimensions than a head has");
  rotaries_.push_back(std::move(frequencies));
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

void Model::embed(int matrix, int target) {
  require(matrix_at(matrix).inputs == width_of(target), "the embedding does not fit its buffer");
  use_vocabulary(matrix_at(matrix));
  append(EmbedOp{matrix, target});
}

void Model::norm(int source, int target, std::vector<float> gain, float epsilon) {
  const int width = width_of(source);
  require(width_of(target) == width && gain.size() == static_cast<size_t>(width),
          "the norm does not fit its buffers");
  gain.resize(round_up(width, kRowAlignment));
  append(NormOp{source, target, std::move(gain), epsilon});
}

void Model::linear(int source, int target, int index, const std::vector<float>& bias,
                   Epilogue epilogue) {
  const Matrix& matrix = matrix_at(index);
  require(matrix.inputs == width_of(source) && matrix.outputs == width_of(target),
          "the matrix does not fit its buffers");
  require(matrix.gated == (epilogue == Epilogue::silu_gate),
          "the epilogue does not fit the matrix");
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

void Model::attention(int source, int target, int layer, int query_heads, float scale, int rotary) {
  require(!selected_, "attention needs every row, so it cannot follow their selection");
  require(layer >= 0 && layer < kv_shape_.layers, "no such KV layer");
  require(rotary >= 0 && static_cast<size_t>(rotary) < rotaries_.size(), "no such rotary table");
  require(query_heads > 0 && query_heads <= 1024 && query_heads % kv_shape_.heads == 0,
          "query heads must be a multiple of KV heads");
  require(width_of(source) == (query_heads + 2 * kv_shape_.heads) * kv_shape_.head_dim &&
              width_of(target) == query_heads * kv_shape_.head_dim,
          "attention does not fit its buffers");
  append(AttentionOp{source, target, layer, query_heads, scale, rotary});
}

void Model::select(std::vector<int> buffers) {
  require(!selected_, "rows are selected only once");
  for (int buffer : buffers) width_of(buffer);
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
