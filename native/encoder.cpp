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
}

void Encoder::start(EncoderInput input) {
  batch_.reset();
  input_ = std::move(input);
  batch_.emplace(input_, model_.vocabulary_, *model_.encoder_limits_);
  done_ = 0;
}

void Encoder::advance(int tokens) {
  require(batch_ && tokens > done_ && tokens <= std::ssize(input_.tokens),
          "the work to do is out of range");
  const int rows = static_cast<int>(input_.tokens.size());
  profile().start_step();
  const ThreadPool::Visit visit(pass_.pool());
  if (done_ == 0) pass_.lay_out(*batch_);
  const int64_t count = std::ssize(stages_), end = tokens * count;
  for (int64_t at = done_ * count; at < end;) {
    const int first = static_cast<int>(at % rows);
    const int size = static_cast<int>(std::min<int64_t>(rows - first, end - at));
    pass_.run_part(stages_[at / rows], {first, first + size});
    at += size;
  }
  if (tokens == rows) pass_.run_part(pooling_, {0, rows});
  done_ = tokens;
}

std::vector<float> Encoder::result() const {
  require(batch_ && done_ == std::ssize(input_.tokens), "the work is not finished");
  const Buffer buffer = *model_.encoder_result_;
  const Rows rows = pass_.all_rows(buffer);
  std::vector<float> result;
  for (int row = 0; row < std::ssize(batch_->spans); ++row) {
    result.insert(result.end(), rows[row], rows[row] + buffer.width);
  }
  return result;
}

}  // namespace headway
