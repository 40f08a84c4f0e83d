#pragma once

#include "forward_pass.h"

namespace headway {

// Turns whole inputs into a row each, at once or in pieces. Not for concurrent use.
//
// A program is a series of stages, each from one attention to the next. Within a stage no row
// depends on another, so the work can stop after any row, and the result is the same.
class Encoder {
 public:
  explicit Encoder(Model& model);

  void start(EncoderInput input);
  // Works until it has done as large a share of the whole as this is of the inputs' tokens.
  void advance(int tokens);
  // Each input's row, end to end, once it has advanced to the last token.
  std::vector<float> result() const;

  Profile& profile() { return pass_.profile(); }

 private:
  Model& model_;
  State no_state_;
  ForwardPass pass_;
  std::vector<Range> stages_;
  Range pooling_;  // The last stage, which is quick and runs whole.
  EncoderInput input_;
  std::optional<Batch> batch_;
  int done_ = 0;
};

}  // namespace headway
