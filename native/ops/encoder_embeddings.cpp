// What an encoder adds to each token's embedding: those of its position and of its segment.
#include "forward_pass.h"

namespace headway {
namespace {

class AddEmbedding : public RowOp {
 protected:
  AddEmbedding(Fields& fields, Model& model)
      : table_(fields.matrix("table")), target_(fields.buffer("target")) {
    require(table_.inputs == target_.width && table_.parts.empty() && !table_.gated,
            "the embedding does not fit its buffer");
    model.require_every_row();
    scratch_floats_ = table_.depth;
  }

  virtual int index(const ForwardPass& pass, int row) const = 0;

  Matrix table_;

 private:
  void run_row(const ForwardPass& pass, int row, float* entry) const override {
    pass.kernels().unpack(table_, index(pass, row), entry);
    pass.kernels().add_scaled(entry, 1, target_.width, pass[target_][row]);
  }

  Buffer target_;
};

class AddPosition : public AddEmbedding {
 public:
  AddPosition(Fields& fields, Model& model)
      : AddEmbedding(fields, model), padding_(fields.optional("padding", &Fields::integer)) {
    int& most = model.encoder_limits().positions;
    most = std::min(most, table_.outputs - (padding_ ? *padding_ + 1 : 0));
    require(most > 0, "the table has no positions");
  }

 private:
  int index(const ForwardPass& pass, int row) const override {
    const int position = pass.position(row);
    if (!padding_) return position;
    if (pass.token(row) == *padding_) return *padding_;
    const int* token = &pass.batch().tokens[pass.first_row() + row];
    const auto skipped = std::count(token - position, token, *padding_);
    return *padding_ + 1 + position - static_cast<int>(skipped);
  }

  std::optional<int> padding_;
};

class AddSegment : public AddEmbedding {
 public:
  AddSegment(Fields& fields, Model& model) : AddEmbedding(fields, model) {
    int& most = model.encoder_limits().segments;
    most = std::min(most, table_.outputs);
  }

 private:
  int index(const ForwardPass& pass, int row) const override {
    return pass.batch().segments[pass.first_row() + row];
  }
};

const Registration<AddPosition> add_position("AddPosition");
const Registration<AddSegment> add_segment("AddSegment");

}  // namespace
}  // namespace headway
