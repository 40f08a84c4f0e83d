// What a program starts from: each token's embedding, and for a prediction head, hidden states.
#include "forward_pass.h"

namespace headway {
namespace {

class Embed : public RowOp {
 public:
  Embed(Fields& fields, Model& model)
      : table_(fields.matrix("table")),
        target_(fields.buffer("target")),
        scale_(fields.number("scale")),
        accumulate_(fields.flag("accumulate")),
        for_images_(fields.optional("for_images", &Fields::integer)) {
    require(!for_images_ || (*for_images_ >= 0 && *for_images_ < table_.outputs),
            "the token for images is outside the vocabulary");
    require(table_.inputs == target_.width && table_.parts.empty(),
            "the embedding does not fit its buffer");
    model.require_every_row();
    model.use_vocabulary(table_);
    scratch_floats_ = table_.depth;
  }

 private:
  void run_row(const ForwardPass& pass, int row, float* entry) const override {
    float* out = pass[target_][row];
    const float scale = scale_;
    const bool is_replaced = for_images_ && !pass.embedding(row).empty();
    pass.kernels().unpack(table_, is_replaced ? *for_images_ : pass.token(row), entry);
    if (!accumulate_) std::fill_n(out, target_.width, 0.0f);
    for (int i = 0; i < target_.width; ++i) out[i] += entry[i] * scale;
  }

  Matrix table_;
  Buffer target_;
  float scale_;
  bool accumulate_;
  std::optional<int> for_images_;
};

class PlaceImages : public Op {
 public:
  PlaceImages(Fields& fields, Model& model) : target_(fields.buffer("target")) {
    model.require_every_row();
  }

  bool needs_rows_done() const override { return false; }

  void run(ForwardPass& pass) const override {
    if (pass.batch().embeddings.empty()) return;
    for (const std::span<const float> embedding : pass.batch().embeddings) {
      require(embedding.empty() || std::ssize(embedding) == target_.width,
              "an image's embedding does not fit");
    }
    pass.queue_rows([this, &pass](int row, int) {
      const std::span<const float> embedding = pass.embedding(row);
      std::copy(embedding.begin(), embedding.end(), pass[target_][row]);
    });
  }

 private:
  Buffer target_;
};

class AppendHidden : public Op {
 public:
  AppendHidden(Fields& fields, Model& model)
      : source_(fields.buffer("source")), target_(fields.buffer("target")) {
    require(target_.width == 2 * source_.width, "the hidden states do not fit their buffer");
    model.require_every_row();
  }

  void run(ForwardPass& pass) const override {
    const size_t width = source_.width;
    const std::vector<float>& given = pass.hidden_states().given;
    require(given.size() == pass.rows() * width, "each row needs a hidden state");
    for (int row = 0; row < pass.rows(); ++row) {
      float* second_half = std::copy_n(pass[source_][row], width, pass[target_][row]);
      std::copy_n(&given[row * width], width, second_half);
    }
    pass.record_time("rows");
  }

 private:
  Buffer source_, target_;
};

const Registration<AppendHidden> append_hidden("AppendHidden");
const Registration<Embed> embed("Embed");
const Registration<PlaceImages> place_images("PlaceImages");

}  // namespace
}  // namespace headway
