// Norms, of whole rows and of heads.
#include "forward_pass.h"

namespace headway {
namespace {

class RmsNorm : public RowOp {
 public:
  RmsNorm(Fields& fields, Model&)
      : source_(fields.buffer("source")),
        target_(fields.buffer("target")),
        gain_(fields.padded_floats("gain", source_.width)),
        epsilon_(fields.number("epsilon")),
        accumulate_(fields.flag("accumulate")) {
    require(target_.width == source_.width, "the norm does not fit its buffers");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    pass.kernels().rms_norm(pass[source_][row], gain_.data(), source_.width, epsilon_,
                            pass[target_][row], accumulate_);
  }

  Buffer source_, target_;
  std::vector<float> gain_;
  float epsilon_;
  bool accumulate_;
};

class LayerNorm : public RowOp {
 public:
  LayerNorm(Fields& fields, Model&)
      : source_(fields.buffer("source")),
        target_(fields.buffer("target")),
        gain_(fields.padded_floats("gain", source_.width)),
        bias_(fields.padded_floats("bias", source_.width)),
        epsilon_(fields.number("epsilon")) {
    require(target_.width == source_.width, "the norm does not fit its buffers");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    pass.kernels().layer_norm(pass[source_][row], gain_.data(), bias_.data(), source_.width,
                              epsilon_, pass[target_][row]);
  }

  Buffer source_, target_;
  std::vector<float> gain_, bias_;
  float epsilon_;
};

class HeadNorm : public RowOp {
 public:
  HeadNorm(Fields& fields, Model&)
      : view_(fields.view("view")),
        epsilon_(fields.number("epsilon")),
        padded_dim_(round_up(view_.head_dim, kRowAlignment)) {
    const int dim = view_.head_dim;
    gain_ = fields.optional("gain", &Fields::floats).value_or(std::vector<float>(dim, 1.0f));
    require(std::ssize(gain_) == dim || std::ssize(gain_) == view_.width(),
            "the gain has the wrong size");
    gain_stride_ = std::ssize(gain_) == dim ? 0 : dim;
    gain_.resize(gain_.size() + kRowAlignment);
    scratch_floats_ = padded_dim_;
  }

 private:
  void run_row(const ForwardPass& pass, int row, float* padded) const override {
    const Heads heads = pass[view_];
    const int dim = view_.head_dim;
    for (int head = 0; head < view_.heads; ++head) {
      // The kernel needs zeros after the head, where the buffer has the next one.
      std::copy_n(heads(row, head), dim, padded);
      std::fill(padded + dim, padded + padded_dim_, 0.0f);
      pass.kernels().rms_norm(padded, &gain_[head * gain_stride_], dim, epsilon_, padded, false);
      std::copy_n(padded, dim, heads(row, head));
    }
  }

  View view_;
  float epsilon_;
  int padded_dim_;
  std::vector<float> gain_;
  int gain_stride_;  // Zero if the heads share their gain.
};

const Registration<RmsNorm> rms_norm("RmsNorm");
const Registration<LayerNorm> layer_norm("LayerNorm");
const Registration<HeadNorm> head_norm("HeadNorm");

}  // namespace
}  // namespace headway
