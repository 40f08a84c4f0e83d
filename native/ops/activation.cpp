// Activations, gates and scales, where the op before them does not apply them itself.
#include "forward_pass.h"

namespace headway {
namespace {

void scale(float* values, int count, float factor) {
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

class Activate : public RowOp {
 public:
  Activate(Fields& fields, Model&)
      : view_(fields.view("view")), activation_(fields.activation("activation")) {}

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const Heads heads = pass[view_];
    for (int head = 0; head < view_.heads; ++head) {
      float* x = heads(row, head);
      pass.kernels().activate(activation_, x, nullptr, view_.head_dim, x);
    }
  }

  View view_;
  Activation activation_;
};

class Gate : public RowOp {
 public:
  Gate(Fields& fields, Model&)
      : values_(fields.view("values")),
        gates_(fields.view("gates")),
        target_(fields.buffer("target")),
        activation_(fields.activation("activation")) {
    require(gates_.has_shape(values_.heads, values_.head_dim) && target_.width == values_.width(),
            "the gates do not fit their values or their target");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const Heads values = pass[values_], gates = pass[gates_];
    const int dim = values_.head_dim;
    for (int head = 0; head < values_.heads; ++head) {
      float* out = pass[target_][row] + head * dim;
      pass.kernels().activate(activation_, gates(row, head), values(row, head), dim, out);
    }
  }

  View values_, gates_;
  Buffer target_;
  Activation activation_;
};

class ScaleRows : public RowOp {
 public:
  ScaleRows(Fields& fields, Model&)
      : buffer_(fields.buffer("buffer")), factors_(fields.buffer("factors")) {
    require(factors_.width == 1, "each row needs one factor");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    scale(pass[buffer_][row], buffer_.width, pass[factors_][row][0]);
  }

  Buffer buffer_, factors_;
};

class Scale : public RowOp {
 public:
  Scale(Fields& fields, Model&)
      : buffer_(fields.buffer("buffer")), factor_(fields.number("factor")) {}

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    scale(pass[buffer_][row], buffer_.width, factor_);
  }

  Buffer buffer_;
  float factor_;
};

class Clamp : public RowOp {
 public:
  Clamp(Fields& fields, Model&)
      : source_(fields.buffer("source")),
        target_(fields.buffer("target")),
        least_(fields.padded_floats("least", 1)[0]),
        most_(fields.padded_floats("most", 1)[0]) {
    require(target_.width == source_.width && least_ <= most_,
            "the clamp does not fit its buffers");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const float* in = pass[source_][row];
    float* out = pass[target_][row];
    for (int i = 0; i < source_.width; ++i) out[i] = std::clamp(in[i], least_, most_);
  }

  Buffer source_, target_;
  float least_, most_;
};

class Standardize : public RowOp {
 public:
  Standardize(Fields& fields, Model&)
      : buffer_(fields.buffer("buffer")),
        means_(fields.padded_floats("means", buffer_.width)),
        factors_(fields.padded_floats("factors", buffer_.width)) {}

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    float* x = pass[buffer_][row];
    for (int i = 0; i < buffer_.width; ++i) x[i] = (x[i] - means_[i]) * factors_[i];
  }

  Buffer buffer_;
  std::vector<float> means_, factors_;
};

class ScaleByPosition : public RowOp {
 public:
  ScaleByPosition(Fields& fields, Model& model)
      : view_(fields.view("view")),
        strength_(fields.number("strength")),
        period_(fields.integer("period")) {
    require(period_ > 0, "the period must be positive");
    model.require_every_row();
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const float periods = static_cast<float>(pass.position(row) / period_);
    const float factor = 1 + strength_ * std::log1p(periods);
    for (int head = 0; head < view_.heads; ++head) {
      scale(pass[view_](row, head), view_.head_dim, factor);
    }
  }

  View view_;
  float strength_;
  int period_;
};

const Registration<Clamp> clamp("Clamp");
const Registration<Standardize> standardize("Standardize");
const Registration<Scale> scale_all("Scale");
const Registration<ScaleByPosition> scale_by_position("ScaleByPosition");
const Registration<ScaleRows> scale_rows("ScaleRows");
const Registration<Activate> activate("Activate");
const Registration<Gate> gate("Gate");

}  // namespace
}  // namespace headway
