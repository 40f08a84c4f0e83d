#pragma once

#include "forward_pass.h"

namespace headway {

// Turns whole inputs into a row each, or an image into its tokens, at once or in pieces. Not for
// concurrent use.
//
// A program is a series of stages, each from one attention to the next. Within a stage no row
// depends on another, so the work can stop after any row, and the result is the same.
class Encoder {
 public:
  explicit Encoder(Model& model);

  void start(EncoderInput input);
  // `height` and `width` count tokens. Each token's square of patches lies together in `pixels`.
  void start_image(std::vector<uint8_t> pixels, int height, int width);
  // Works until it has done as large a share of the whole as this is of the tokens.
  void advance(int tokens) { advance_stages(tokens * std::ssize(stages_)); }
  // The same, in finer units: each is one token's share of one stage.
  void advance_stages(int64_t end);
  // The rows of the result, end to end, once it has advanced to the last token.
  std::vector<float> result() const;

  Profile& profile() { return pass_.profile(); }

 private:
  bool is_tower() const { return model_.encoder_limits_->patch_bytes > 0; }
  int rows_per_token() const { return model_.merged_side_ * model_.merged_side_; }

  Model& model_;
  State no_state_;
  ForwardPass pass_;
  std::vector<Range> stages_;
  Range pooling_;  // The last stage of text, which is quick and runs whole.
  EncoderInput input_;
  std::optional<Batch> batch_;
  int64_t done_ = 0, total_ = 0;
};

}  // namespace headway
