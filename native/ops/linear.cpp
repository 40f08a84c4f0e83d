// Products with a matrix: plain, gated, or one for each head.
#include "forward_pass.h"

namespace headway {
namespace {

class Linear : public Op {
 public:
  Linear(Fields& fields, Model&)
      : Linear(fields, fields.flag("accumulate") ? Epilogue::add : Epilogue::store,
               Activation::identity) {}

  bool needs_rows_done() const override { return false; }

  void run(ForwardPass& pass) const override {
    pass.defer(pass[source_], {.matrix = &matrix_,
                               .rows = pass.rows(),
                               .bias = matrix_.bias(),
                               .epilogue = epilogue_,
                               .activation = activation_,
                               .out = pass[target_]});
    if (!deferred_) pass.multiply("linear", matrix_);
  }

 protected:
  Linear(Fields& fields, Epilogue epilogue, Activation activation)
      : source_(fields.buffer("source")),
        target_(fields.buffer("target")),
        matrix_(fields.biased_matrix("matrix")),
        epilogue_(epilogue),
        activation_(activation),
        deferred_(fields.has("deferred") && fields.flag("deferred")) {
    require(matrix_.inputs == source_.width && matrix_.outputs == target_.width,
            "the matrix does not fit its buffers");
    require(matrix_.gated == (epilogue == Epilogue::gate),
            "the matrix is packed for another kind of product");
  }

 private:
  Buffer source_, target_;
  BiasedMatrix matrix_;
  Epilogue epilogue_;
  Activation activation_;
  bool deferred_;  // It shares the job of a later op, as backends/cpu/grouping.py arranges.
};

class GatedLinear : public Linear {
 public:
  GatedLinear(Fields& fields, Model&)
      : Linear(fields, Epilogue::gate, fields.activation("activation")) {}
};

class HeadLinear : public Op {
 public:
  HeadLinear(Fields& fields, Model&)
      : source_(fields.view("source")),
        target_(fields.buffer("target")),
        matrices_(fields.list("matrices", &Fields::matrix)) {
    require(std::ssize(matrices_) == source_.heads, "each head needs a matrix");
    inputs_ = matrices_[0].inputs;
    outputs_ = matrices_[0].outputs;
    for (const Matrix& matrix : matrices_) {
      require(!matrix.gated && matrix.inputs == inputs_ && matrix.outputs == outputs_,
              "the heads' matrices differ in shape");
    }
    rest_ = source_.head_dim - inputs_;
    require(rest_ >= 0 && target_ != source_.buffer &&
                target_.width == int64_t{source_.heads} * (outputs_ + rest_),
            "the matrices do not fit their buffers");
  }

  // A product reads and writes whole vectors, so each head goes through padded rows of its own.
  void run(ForwardPass& pass) const override {
    const int rows = pass.rows(), heads = source_.heads;
    const Heads source = pass[source_];
    const Rows in = pass.temporary_rows(0, heads * rows, inputs_);
    const Rows out = pass.temporary_rows(1, heads * rows, outputs_);
    pass.queue_rows([=, this](int row, int) {
      for (int head = 0; head < heads; ++head) {
        std::copy_n(source(row, head), inputs_, in[head * rows + row]);
      }
    });
    for (int head = 0; head < heads; ++head) {
      pass.add_product({in.from(head * rows)},
                       {.matrix = &matrices_[head], .rows = rows, .out = out.from(head * rows)});
    }
    pass.multiply("grouped", matrices_[0]);
    pass.queue_rows([=, this, targets = pass[target_]](int row, int) {
      float* target = targets[row];
      for (int head = 0; head < heads; ++head) {
        target = std::copy_n(out[head * rows + row], outputs_, target);
        target = std::copy_n(source(row, head) + inputs_, rest_, target);
      }
    });
  }

 private:
  View source_;
  Buffer target_;
  std::vector<Matrix> matrices_;
  int inputs_, outputs_, rest_;
};

const Registration<HeadLinear> head_linear("HeadLinear");
const Registration<Linear> linear("Linear");
const Registration<GatedLinear> gated_linear("GatedLinear");

}  // namespace
}  // namespace headway
