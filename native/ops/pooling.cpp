// The end of an encoder: one row for each input, and the buffer that holds the result.
#include "forward_pass.h"

namespace headway {
namespace {

enum class Mode { cls, last, max, mean, mean_sqrt_length, weighted_mean };

Mode mode_named(const std::string& name) {
  static const std::map<std::string, Mode> known = {
      {"cls", Mode::cls},   {"lasttoken", Mode::last},
      {"max", Mode::max},   {"mean_sqrt_len_tokens", Mode::mean_sqrt_length},
      {"mean", Mode::mean}, {"weightedmean", Mode::weighted_mean}};
  require(known.contains(name), "the mode of pooling is not implemented");
  return known.at(name);
}

class Pool : public Op {
 public:
  Pool(Fields& fields, Model& model)
      : source_(fields.buffer("source")),
        target_(fields.buffer("target")),
        mode_(mode_named(fields.text("mode"))) {
    require(target_.width == source_.width && target_ != source_, "the pooling has no target");
    model.encoder_limits();
    model.select_rows();
  }

  bool starts_stage() const override { return true; }

  void run(ForwardPass& pass) const override {
    pass.keep_span_rows();
    pass.queue_rows([this, &pass](int row, int) {
      const Batch::Span& span = pass.batch().spans[row];
      pool(pass.kernels(), pass[source_].from(span.first_row), {span.unpooled, span.tokens},
           pass[target_][row]);
    });
    // Later ops may write the rows of the source that other inputs still need.
    pass.finish_rows();
  }

 private:
  void pool(const Kernels& kernels, Rows rows, Range tokens, float* out) const {
    const int width = source_.width;
    std::copy_n(rows[mode_ == Mode::last ? tokens.end - 1 : tokens.first], width, out);
    if (mode_ == Mode::cls || mode_ == Mode::last) return;
    if (mode_ == Mode::max) {
      for (int token = tokens.first; token < tokens.end; ++token) {
        for (int i = 0; i < width; ++i) out[i] = std::max(out[i], rows[token][i]);
      }
      return;
    }
    std::fill_n(out, width, 0.0f);
    double total = 0;
    for (int token = tokens.first; token < tokens.end; ++token) {
      const int weight = mode_ == Mode::weighted_mean ? token + 1 : 1;
      kernels.add_scaled(rows[token], static_cast<float>(weight), width, out);
      total += weight;
    }
    if (mode_ == Mode::mean_sqrt_length) total = std::sqrt(total);
    for (int i = 0; i < width; ++i) out[i] /= static_cast<float>(total);
  }

  Buffer source_, target_;
  Mode mode_;
};

class Return : public Op {
 public:
  Return(Fields& fields, Model& model) { model.complete_encoder(fields.buffer("source")); }

  void run(ForwardPass&) const override {}
};

const Registration<Pool> pool("Pool");
const Registration<Return> result("Return");

}  // namespace
}  // namespace headway
