#include "model.h"

namespace headway {

Model::Model(const std::string& instruction_set, const std::vector<Place>& places)
    : Model(instruction_set, std::make_shared<ThreadPool>(places)) {}

Model::Model(const std::string& instruction_set, std::shared_ptr<ThreadPool> threads)
    : kernels_(kernels_for(instruction_set)),
      shared_(std::make_shared<Shared>(kernels_, std::move(threads))) {}

void Model::add_kv_group(int heads, int head_dim, int vectors, int window) {
  require(vectors == 1 || vectors == 2, "a token has a key and a value, or one latent");
  kv_shapes_.push_back(
      {.heads = heads, .head_dim = head_dim, .vectors = vectors, .window = window});
}

void Model::add_op(const std::string& name, FieldValues values) {
  require(!complete_, "the program is already complete");
  Fields fields(*this, std::move(values));
  std::unique_ptr<Op> op = make_op(name, fields, *this);
  fields.require_all_read();
  ops_.push_back(std::move(op));
}

Buffer Model::buffer(const std::string& name, int width) {
  require(is_width(width), "a buffer's width is out of range");
  const int next = static_cast<int>(widths_.size());
  const auto [entry, is_new] = buffer_indices_.try_emplace({name, width}, next);
  if (is_new) widths_.push_back(width);
  return {entry->second, width};
}

Rotary Model::rotary(const RotaryTable& table) {
  require(table.frequencies.size() <= kMaxWidth / 2, "there are too many rotary frequencies");
  require(table.axes.empty() ||
              (table.axes.size() == table.frequencies.size() && all_below(table.axes, kAxes)),
          "each rotary frequency needs an axis");
  const auto index = std::find(rotaries_.begin(), rotaries_.end(), table) - rotaries_.begin();
  if (index == std::ssize(rotaries_)) rotaries_.push_back(table);
  return {static_cast<int>(index), static_cast<int>(table.frequencies.size())};
}

int Model::kv_group(const KvShape& shape) const {
  const auto [heads, head_dim, vectors, window] = shape;
  require(is_small(heads) && is_small(head_dim), "KV heads and their size must be from 1 to 1024");
  for (int group = 0; group < std::ssize(kv_shapes_); ++group) {
    const KvCache& cache = kv_shapes_[group];
    if (cache.heads == heads && cache.head_dim == head_dim && cache.vectors == vectors &&
        cache.window == window) {
      return group;
    }
  }
  throw std::invalid_argument("its keys and values belong to no declared cache group");
}

KvLayer Model::add_kv_layer(const KvShape& shape) {
  require_every_row();
  const int group = kv_group(shape);
  require(kv_shapes_[group].layers < 1024, "there are too many layers");
  return {group, kv_shapes_[group].layers++};
}

KvLayer Model::latest_kv_layer(const KvShape& shape) const {
  const int group = kv_group(shape);
  require(kv_shapes_[group].layers > 0, "no earlier layer has keys and values to share");
  return {group, kv_shapes_[group].layers - 1};
}

size_t Model::add_recurrent_state(size_t floats) {
  require_every_row();
  const size_t offset = recurrent_floats_.value_or(0);
  require(offset + floats < size_t{1} << 32, "the recurrent state is too large");
  recurrent_floats_ = offset + floats;
  return offset;
}

KeptView Model::keep_for_replay(const View& view) {
  return {view, std::exchange(kept_floats_, kept_floats_ + round_up(view.width(), 16))};
}

void Model::use_vocabulary(const Matrix& matrix) {
  require(!matrix.gated && (vocabulary_ == 0 || vocabulary_ == matrix.outputs),
          "the embedding and the output head differ in vocabulary");
  vocabulary_ = matrix.outputs;
}

void Model::require_every_row() const {
  require(!selected_, "the op needs every row, so it cannot follow their selection");
}

void Model::select_rows() {
  require_every_row();
  selected_ = true;
}

void Model::complete() {
  require(selected_, "rows must be selected before sampling");
  require(!encoder_limits_, "an encoder cannot sample");
  complete_ = true;
}

EncoderLimits& Model::encoder_limits() {
  return encoder_limits_ ? *encoder_limits_ : encoder_limits_.emplace();
}

void Model::merge_patches(int side) {
  require(encoder_limits().patch_bytes > 0 && side > 0 && side <= 32, "there are no such patches");
  select_rows();
  merged_side_ = side;
  first_merged_buffer_ = widths_.size();
}

void Model::complete_encoder(Buffer result) {
  require(selected_ && encoder_limits_, "rows must be pooled before they are returned");
  encoder_result_ = result;
  complete_ = true;
}

}  // namespace headway
