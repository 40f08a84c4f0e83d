#include "weights.h"

#include <numeric>

namespace headway {
namespace {

// Sixteen outputs share a cache line of a panel, so they are packed by one thread.
constexpr int kPackRows = 16;

// This much of each of those rows is copied at a time, so that its target stays in the L1 cache.
constexpr size_t kCopyBytes = 1024;

template <size_t Unit>
void copy_strided(const uint8_t* source, size_t bytes, std::byte* target, size_t stride) {
  for (; bytes >= Unit; bytes -= Unit, source += Unit, target += stride) {
    std::memcpy(target, source, Unit);
  }
  if (bytes > 0) std::memcpy(target, source, bytes);
}

void require_shape(int64_t outputs, int inputs) {
  require(is_width(outputs) && is_width(inputs), "a matrix's shape is out of range");
}

}  // namespace

int Weights::add(Matrix matrix) {
  entries_.push_back({std::move(matrix)});
  return static_cast<int>(entries_.size()) - 1;
}

int Weights::add_matrix(int outputs, int inputs, Format format, bool gated) {
  require_shape(outputs, inputs);
  require(format != Format::quantised, "a quantised matrix needs its type");
  return add(Matrix(outputs, inputs, format, gated, kernels_.panel));
}

int Weights::add_quantised(int outputs, int inputs, bool gated, std::vector<int> input_order,
                           const Quantisation& quantisation) {
  require_shape(outputs, inputs);
  require(inputs % kChunk == 0, "a quantised matrix's inputs must be a multiple of 32");
  require(input_order.empty() || std::ssize(input_order) == inputs, "the order has the wrong size");
  for (int input : input_order) require(input >= 0 && input < inputs, "an input is out of range");
  return add(Matrix(outputs, inputs, quantisation, gated, kernels_.panel, std::move(input_order)));
}

int Weights::add_gguf_matrix(int outputs, int inputs, bool gated, std::vector<int> input_order,
                             const std::string& type) {
  const Quantisation& quantisation = gguf_type(type).quantisation;
  require(inputs % quantisation.span == 0, "a row ends within a block");
  return add_quantised(outputs, inputs, gated, std::move(input_order), quantisation);
}

int Weights::add_grouped_matrix(int outputs, int inputs, bool gated, std::vector<int> input_order,
                                int bits, int group_size, Scaling scaling, Format scale_type,
                                float factor) {
  require(group_size > 0, "the group size must be positive");
  Quantisation type{.bits = bits, .scaling = scaling, .float_type = scale_type, .factor = factor};
  if (scaling == Scaling::e8m0 || scaling == Scaling::e4m3) {
    require(bits == 4 && (group_size == 16 || group_size == 32), "no kernel has such groups");
    type.levels = Levels::e2m1;
    type.group = type.span = group_size;
  } else {
    require(scaling == Scaling::scale || scaling == Scaling::zero_point, "no such scaling");
    type.span = group_size >= inputs ? kQuantBlock : std::gcd(group_size, kQuantBlock);
    type.group = bits == 8 ? 16 : kChunk;
    require((bits == 4 || bits == 8) && type.span >= kChunk, "no kernel has such groups");
  }
  require(is_float(scale_type), "scales must be floating point");
  return add_quantised(outputs, inputs, gated, std::move(input_order), type);
}

int Weights::stack(const std::vector<int>& indices, bool gated) {
  require(!indices.empty(), "a stack needs parts");
  std::vector<Matrix> parts;
  int64_t rows = 0;
  for (int index : indices) {
    const Matrix& part = parts.emplace_back(use(index));
    require(!part.gated && part.parts.empty() && part.inputs == parts[0].inputs,
            "the parts do not fit together");
    rows += part.outputs;
  }
  require_shape(rows, parts[0].inputs);
  require(!gated || rows % 2 == 0, "the gate and the up differ in size");
  return add(Matrix(static_cast<int>(gated ? rows / 2 : rows), gated, std::move(parts)));
}

size_t Weights::checked(int index) const {
  require(index >= 0 && index < std::ssize(entries_), "no such matrix");
  return index;
}

size_t Weights::matrix_bytes(int index) const {
  const Matrix& matrix = entries_[checked(index)].matrix;
  return matrix.parts.empty() ? round_up<size_t>(matrix.bytes(), kCacheLine) : 0;
}

size_t Weights::bytes() const {
  size_t total = 0;
  for (int index = 0; index < std::ssize(entries_); ++index) total += matrix_bytes(index);
  return total;
}

void Weights::place(int index, std::span<std::byte> memory, bool writable,
                    std::shared_ptr<void> owner) {
  Entry& entry = entries_[checked(index)];
  require(!entry.in_use, "the matrix is already in use");
  require(!memory.data() || memory.size() == matrix_bytes(index),
          "the memory does not fit the matrix");
  entry.matrix.data = memory.data();
  entry.writable = writable;
  entry.owner = std::move(owner);
}

void Weights::detach(int index) { place(index, {}, true, nullptr); }

// The system puts a page on the NUMA node of the thread that first writes it. So each node's
// threads write the panels that they will multiply: with zeros, or with a copy if the matrix has
// data.
void Weights::allocate(Matrix& matrix) {
  const std::byte* old = std::exchange(matrix.data, arena_.allocate(matrix.bytes()));
  const Shares& shares = pool_.shares();
  if (shares.nodes() == 1) return;
  std::vector<Range> runs;
  shares.divide_tasks(matrix.panels(), runs);
  const size_t bytes = matrix.bytes_before(matrix.depth);
  const auto write = [&](int panel, int, int) {
    if (old) {
      std::memcpy(matrix.panel_data(panel), old + panel * bytes, bytes);
    } else {
      std::memset(matrix.panel_data(panel), 0, bytes);
    }
  };
  const ThreadPool::Visit visit(pool_);
  pool_.for_each_in(runs, write, /*steals=*/false);
}

const Matrix& Weights::with_memory(int index) {
  Matrix& matrix = entries_[checked(index)].matrix;
  if (!matrix.data && matrix.parts.empty()) allocate(matrix);
  return matrix;
}

const Matrix& Weights::use(int index) {
  Entry& entry = entries_[checked(index)];
  entry.in_use = true;
  // A file's pages lie on whichever node first read them.
  if (entry.owner && !entry.writable && pool_.shares().nodes() > 1) {
    allocate(entry.matrix);
    entry.owner = nullptr;
  }
  return with_memory(index);
}

const Matrix& Weights::to_pack(Destination to, int count) {
  const Matrix& matrix = with_memory(to.matrix);
  require(entries_[to.matrix].writable && matrix.parts.empty(), "the matrix cannot be written");
  require(to.first >= 0 && count >= 0 && count <= matrix.outputs - to.first,
          "the rows do not fit the matrix");
  require(matrix.gated || !to.up_half, "the matrix has no up half");
  return matrix;
}

void Weights::touch(const std::vector<int>& indices) {
  constexpr size_t kPage = 4096;
  std::vector<const Matrix*> matrices;
  for (int index : indices) matrices.push_back(&to_pack({index, 0, false}, 0));
  pool_.for_each(static_cast<int>(matrices.size()), [&](int task, int) {
    volatile std::byte* data = matrices[task]->data;
    const size_t bytes = matrices[task]->bytes();
    for (size_t at = 0; at < bytes; at += kPage) data[at] = std::byte{0};
  });
  pool_.rest();
}

// Floats that keep their type are only transposed, in units of what one lane reads in a step.
void Weights::copy_floats(const Matrix& matrix, Destination to, const uint8_t* rows, int count) {
  const size_t row_bytes = size_t{1} * matrix.inputs * bits_of(matrix.format) / 8;
  const auto copy = matrix.format == Format::f16 ? copy_strided<2> : copy_strided<4>;
  const size_t unit = matrix.format == Format::f16 ? 2 : 4, panel = matrix.panel;
  pool_.for_each(ceil_div(count, kPackRows), [&](int task, int) {
    for (size_t at = 0; at < row_bytes; at += kCopyBytes) {
      for (int row = task * kPackRows; row < std::min(count, (task + 1) * kPackRows); ++row) {
        const int column = matrix.packed_column(to.first + row, to.up_half);
        std::byte* target = matrix.panel_data(column / panel) + at * panel + column % panel * unit;
        copy(rows + row * row_bytes + at, std::min(kCopyBytes, row_bytes - at), target,
             unit * panel);
      }
    }
  });
  pool_.rest();
}

void Weights::pack(Destination to, std::span<const uint8_t> rows, int count, Format format) {
  const Matrix& matrix = to_pack(to, count);
  require(is_float(format), "checkpoint rows must be floating point");
  require(matrix.format != Format::quantised, "floats cannot become a file's own type");
  const size_t row_bytes = size_t{1} * matrix.inputs * bits_of(format) / 8;
  require(rows.size() == count * row_bytes, "the rows do not fit the matrix");
  if (format == matrix.format) return copy_floats(matrix, to, rows.data(), count);
  std::vector<float> wide(size_t{1} * pool_.size() * matrix.depth);
  pool_.for_each(ceil_div(count, kPackRows), [&](int task, int thread) {
    float* row = &wide[size_t{1} * thread * matrix.depth];
    for (int i = task * kPackRows; i < std::min(count, (task + 1) * kPackRows); ++i) {
      std::fill(row + matrix.inputs, row + matrix.depth, 0.0f);
      kernels_.widen(&rows[i * row_bytes], format, matrix.inputs, row);
      kernels_.pack(matrix, matrix.packed_column(to.first + i, to.up_half), row);
    }
  });
  pool_.rest();
}

template <class Read>
void Weights::repack(const Matrix& matrix, Destination to, int count, const Read& read) {
  pool_.for_each(ceil_div(count, kPackRows), [&](int task, int) {
    UnpackedBlock block;
    for (int input = 0; input < matrix.inputs; input += kQuantBlock) {
      for (int row = task * kPackRows; row < std::min(count, (task + 1) * kPackRows); ++row) {
        read(row, input, std::min(kQuantBlock, matrix.inputs - input), block);
        const int column = matrix.packed_column(to.first + row, to.up_half);
        write_block(matrix, column, input, block, kernels_.signed_bytes);
      }
    }
  });
  pool_.rest();
}

void Weights::pack_gguf(Destination to, std::span<const uint8_t> rows, int count,
                        const std::string& name) {
  const Matrix& matrix = to_pack(to, count);
  const GgufType& type = gguf_type(name);
  require(matrix.quantisation == type.quantisation && matrix.inputs % type.quantisation.span == 0,
          "the matrix is of another type");
  const size_t row_bytes = type.row_bytes(matrix.inputs);
  require(rows.size() == count * row_bytes, "the rows do not fit the matrix");
  repack(matrix, to, count, [&](int row, int input, int inputs, UnpackedBlock& block) {
    type.read(&rows[row * row_bytes], input, inputs, block);
  });
}

void Weights::pack_grouped(Destination to, const GroupedRows& rows) {
  const int count = static_cast<int>(rows.places.size());
  const Matrix& matrix = to_pack(to, count);
  rows.check(matrix);
  repack(matrix, to, count, [&](int row, int input, int inputs, UnpackedBlock& block) {
    rows.read(matrix, row, input, inputs, block);
  });
}

std::vector<float> Weights::unpack(int index, int output, bool up_half) {
  const Matrix& matrix = with_memory(index);
  require(
      matrix.parts.empty() && output >= 0 && output < matrix.outputs && (matrix.gated || !up_half),
      "no such output");
  std::vector<float> row(matrix.depth);
  kernels_.unpack(matrix, matrix.packed_column(output, up_half), row.data());
  row.resize(matrix.inputs);
  return row;
}

}  // namespace headway
