#include "encoder.h"

namespace headway {

Encoder::Encoder(Model& model)
    : model_(model),
      no_state_(model.kv_shapes_, model.recurrent_floats_, {{}, kTileTokens, false}, false),
      pass_(model, no_state_) {
  require(model.encoder_result_.has_value(), "the program is not an encoder");
  for (const std::unique_ptr<Op>& op : model.ops_) {
    if (op->starts_stage()) {
      stages_.push_back(pooling_);
      pooling_.first = pooling_.end;
    }
    ++pooling_.end;
  }
  require(is_tower() == (model.first_merged_buffer_ != SIZE_MAX), "patches must be merged");
  if (is_tower()) stages_.push_back(std::exchange(pooling_, {}));
}

void Encoder::start(EncoderInput input) {
  batch_.reset();
  input_ = std::move(input);
  batch_.emplace(input_, std::max(1, model_.vocabulary_), *model_.encoder_limits_);
  done_ = 0;
  total_ = std::ssize(input_.tokens) / rows_per_token() * std::ssize(stages_);
}

void Encoder::start_image(std::vector<uint8_t> pixels, int height, int width) {
  const int side = model_.merged_side_, most = model_.encoder_limits_->coordinates / side;
  require(is_tower() && height > 0 && width > 0 && height <= most && width <= most,
          "the image's size is out of range");
  const int rows = height * width * rows_per_token();
  require(std::ssize(pixels) >= rows, "the image has too few pixels");
  const std::vector<int> zeros(rows);
  EncoderInput input{
      zeros, zeros, {rows}, {0}, std::move(pixels), {}, {1, height * side, width * side}};
  for (int row = 0; row < rows; ++row) {
    const int token = row / rows_per_token(), patch = row % rows_per_token();
    const int down = token / width * side + patch / side,
              across = token % width * side + patch % side;
    input.coordinates.insert(input.coordinates.end(), {0, down, across});
  }
  start(std::move(input));
}

void Encoder::advance_stages(int64_t end) {
  require(batch_ && end > done_ && end <= total_, "the work to do is out of range");
  const int each = rows_per_token(), rows = static_cast<int>(input_.tokens.size());
  const int tokens = rows / each;
  profile().start_step();
  const ThreadPool::Visit visit(pass_.pool());
  if (done_ == 0) pass_.lay_out(*batch_);
  while (done_ < end) {
    const int first = static_cast<int>(done_ % tokens);
    const int size = static_cast<int>(std::min<int64_t>(tokens - first, end - done_));
    pass_.run_part(stages_[done_ / tokens], {first * each, (first + size) * each});
    done_ += size;
  }
  if (end == total_) pass_.run_part(pooling_, {0, rows});
}

std::vector<float> Encoder::result() const {
  require(batch_ && done_ == total_, "the work is not finished");
  const Buffer buffer = *model_.encoder_result_;
  const Rows rows = pass_.all_rows(buffer);
  const auto count =
      is_tower() ? std::ssize(input_.tokens) / rows_per_token() : std::ssize(batch_->spans);
  std::vector<float> result;
  for (int row = 0; row < count; ++row) {
    result.insert(result.end(), rows[row], rows[row] + buffer.width);
  }
  return result;
}

}  // namespace headway
