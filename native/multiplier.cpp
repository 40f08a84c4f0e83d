#include "multiplier.h"

namespace headway {
namespace {

// A part writes whole panels, so each has padded columns of its own.
int padded_outputs(const Matrix& part) { return round_up(part.outputs, kRowAlignment); }

size_t sums_stride(const Matrix& stack) {
  size_t floats = kCacheLine / sizeof(float);
  for (const Matrix& part : stack.parts) floats += padded_outputs(part);
  return floats;
}

bool prepare_alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.inputs == b.inputs && a.order == b.order &&
         a.quantisation == b.quantisation;
}

}  // namespace

void Multiplier::plan(const Shares& shares) {
  products_.clear();
  offsets_.clear();
  preparations_.clear();
  stacks_.clear();
  prepared_bytes_ = 0;
  split_stacks();
  prepared_ = prepared_memory_.reserve(prepared_bytes_);
  for (size_t i = 0; i < products_.size(); ++i) products_[i].prepared = prepared_ + offsets_[i];
  plan_.cut(products_, shares, kernels_.strips);
}

void Multiplier::split_stacks() {
  size_t floats = 0;
  for (const auto& [in, product] : given_) {
    if (!product.matrix->parts.empty()) floats += product.rows * sums_stride(*product.matrix);
  }
  float* free_sums = sum_memory_.reserve<float>(floats);
  for (const auto& [in, product] : given_) {
    if (product.matrix->parts.empty()) {
      add_part(in, product);
      continue;
    }
    Rows out{free_sums, sums_stride(*product.matrix)};
    free_sums += product.rows * out.stride;
    stacks_.push_back({product, out});
    for (const Matrix& part : product.matrix->parts) {
      add_part(in, {.matrix = &part, .rows = product.rows, .out = out});
      out.data += padded_outputs(part);
    }
  }
}

// Neighbours often read the same rows, as all the experts of one token do.
void Multiplier::add_part(const Inputs& in, const Product& product) {
  const auto can_share = [&](const Preparation& last) {
    const Product& other = products_[last.product];
    if (other.rows != product.rows || !prepare_alike(*other.matrix, *product.matrix)) return false;
    for (int row = 0; row < product.rows; ++row) {
      if (last.in[row] != in[row]) return false;
    }
    return true;
  };
  if (preparations_.empty() || !can_share(preparations_.back())) {
    preparations_.push_back({in, static_cast<int>(products_.size()), prepared_bytes_});
    const size_t bytes = kernels_.prepared_bytes(*product.matrix, product.rows);
    prepared_bytes_ += round_up<size_t>(bytes, kCacheLine);
  }
  offsets_.push_back(preparations_.back().offset);
  products_.push_back(product);
}

bool Multiplier::goes_by_row(int rows) const {
  return std::all_of(given_.begin(), given_.end(), [&](const Given& each) {
    return !each.in.listed && each.product.rows == rows;
  });
}

void Multiplier::prepare_row(int row) const {
  for (int index = 0; index < std::ssize(preparations_); ++index) prepare({index, row});
}

std::vector<Multiplier::Row> Multiplier::rows_to_prepare() const {
  std::vector<Row> rows;
  for (int index = 0; index < std::ssize(preparations_); ++index) {
    const int count = products_[preparations_[index].product].rows;
    for (int row = 0; row < count; ++row) rows.push_back({index, row});
  }
  return rows;
}

size_t Multiplier::floats_to_prepare() const {
  size_t floats = 0;
  for (const Preparation& each : preparations_) {
    floats += size_t{1} * products_[each.product].rows * products_[each.product].matrix->inputs;
  }
  return floats;
}

void Multiplier::prepare(Row row) const {
  const auto& [in, index, offset] = preparations_[row.index];
  const Product& product = products_[index];
  kernels_.prepare(*product.matrix, in[row.row], row.row, product.rows, prepared_ + offset);
}

std::span<const std::byte> Multiplier::first_weights(int thread) const {
  const Range run = runs()[thread];
  if (run.size() == 0) return {};
  const ProductPlan::Task task = plan_.task(run.first, thread);
  if (task.strips.size() > 0) return {};
  const Matrix& matrix = *products_[task.product].matrix;
  const int panels = std::min(run.size(), matrix.panels() - task.panel);
  return {matrix.panel_data(task.panel), panels * matrix.bytes_before(matrix.depth)};
}

size_t Multiplier::scratch_bytes() const {
  int rows = 0;
  for (const Product& product : products_) rows = std::max(rows, product.rows);
  return sizeof(float) * rows * kernels_.panel;
}

Range Multiplier::multiply(int index, int owner, float* scratch) const {
  const auto [product, panel, rows, strips] = plan_.task(index, owner);
  const int width = products_[product].matrix->outputs_per_panel(), first = panel * width;
  if (strips.size() == 0) {
    kernels_.multiply(products_[product], panel, rows.first, rows.end, scratch);
    return {first, first + width};
  }
  kernels_.multiply_strips(products_[product], panel, strips, scratch);
  const int lanes = width / kernels_.strips;
  return {first + strips.first * lanes, first + strips.end * lanes};
}

std::vector<Multiplier::Row> Multiplier::rows_to_finish() const {
  std::vector<Row> rows;
  for (int index = 0; index < std::ssize(stacks_); ++index) {
    for (int row = 0; row < stacks_[index].product.rows; ++row) rows.push_back({index, row});
  }
  return rows;
}

void Multiplier::finish(Row row) const {
  const Product& product = stacks_[row.index].product;
  const Matrix& matrix = *product.matrix;
  float *sum = stacks_[row.index].sums[row.row], *result = product.out[row.row];
  int width = 0, padded = 0;
  for (const Matrix& part : matrix.parts) {
    if (padded != width) std::memmove(sum + width, sum + padded, sizeof(float) * part.outputs);
    width += part.outputs;
    padded += padded_outputs(part);
  }
  for (int i = 0; product.bias && i < width; ++i) sum[i] += product.bias[i];
  if (matrix.gated) {
    kernels_.activate(product.activation, sum, sum + matrix.outputs, matrix.outputs, result);
  } else if (product.epilogue == Epilogue::add) {
    for (int i = 0; i < width; ++i) result[i] += sum[i];
  } else {
    kernels_.activate(product.activation, sum, nullptr, width, result);
  }
}

}  // namespace headway
