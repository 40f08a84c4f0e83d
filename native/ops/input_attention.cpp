// Attention within each whole input of an encoder.
#include "forward_pass.h"

namespace headway {
namespace {

constexpr int kQueriesPerTask = 96;

class InputAttention : public Op {
 public:
  InputAttention(Fields& fields, Model& model)
      : queries_(fields.view("queries")),
        keys_(fields.view("keys")),
        values_(fields.view("values")),
        target_(fields.buffer("target")),
        scale_(fields.number("scale")),
        causal_(fields.flag("causal")) {
    require(is_small(queries_.heads) && is_small(keys_.head_dim) && scale_ > 0 &&
                queries_.heads % keys_.heads == 0 && queries_.head_dim == keys_.head_dim &&
                values_.has_shape(keys_.heads, keys_.head_dim),
            "the queries, keys and values do not fit together");
    require(target_.width == queries_.width() && target_ != queries_.buffer,
            "the target does not fit the queries");
    model.require_every_row();
    model.encoder_limits();
  }

  bool starts_stage() const override { return true; }

  void run(ForwardPass& pass) const override {
    const std::vector<InputHead> heads = lay_out(pass);
    // The rest of this stage overwrites the keys and values of each row that it has done.
    if (pass.first_row() == 0) pack(pass, heads);
    attend(pass, heads);
    pass.record_time("attention");
  }

 private:
  struct Task {
    int span;
    int head;
    Range queries;
  };

  static Rows head_rows(const ForwardPass& pass, const View& view, int first_row, int head) {
    const Rows whole = pass.all_rows(view.buffer);
    return {whole[first_row] + view.start + head * view.stride, whole.stride};
  }

  // For each span, each of its KV heads.
  std::vector<InputHead> lay_out(ForwardPass& pass) const {
    const int panel = pass.kernels().panel;
    std::vector<InputHead> heads;
    size_t floats = 0;
    for (const Batch::Span& span : pass.batch().spans) {
      heads.insert(heads.end(), keys_.heads, {span.tokens, keys_.head_dim});
      floats += keys_.heads * heads.back().floats(panel);
      pass.reserve_thread_scratch(sizeof(float) * heads.back().scratch_floats(panel));
    }
    float* memory = pass.stage_memory(floats);
    for (InputHead& head : heads) head.packed = std::exchange(memory, memory + head.floats(panel));
    return heads;
  }

  void pack(ForwardPass& pass, const std::vector<InputHead>& heads) const {
    pass.pool().for_each(static_cast<int>(heads.size()), [&](int task, int) {
      const int first_row = pass.batch().spans[task / keys_.heads].first_row;
      const int head = task % keys_.heads;
      pass.kernels().pack_input(heads[task], head_rows(pass, keys_, first_row, head),
                                head_rows(pass, values_, first_row, head));
    });
  }

  std::vector<Task> tasks(const ForwardPass& pass) const {
    const std::vector<Batch::Span>& spans = pass.batch().spans;
    std::vector<Task> tasks;
    for (int span = 0; span < std::ssize(spans); ++span) {
      const int first = pass.first_row() - spans[span].first_row;
      const Range queries{std::max(0, first), std::min(spans[span].tokens, first + pass.rows())};
      if (queries.size() <= 0) continue;
      const int parts = ceil_div(queries.size(), kQueriesPerTask);
      for (int head = 0; head < queries_.heads; ++head) {
        for (int part = 0; part < parts; ++part) {
          tasks.push_back({span, head, queries.part(parts, part)});
        }
      }
    }
    return tasks;
  }

  void attend(ForwardPass& pass, const std::vector<InputHead>& heads) const {
    const std::vector<Task> all = tasks(pass);
    const int dim = queries_.head_dim, group = queries_.heads / keys_.heads;
    const View target{target_, 0, queries_.heads, dim, dim};
    pass.pool().for_each(static_cast<int>(all.size()), [&](int task, int thread) {
      const auto [span, head, queries] = all[task];
      const int first_row = pass.batch().spans[span].first_row;
      pass.kernels().attend_input(heads[span * keys_.heads + head / group],
                                  head_rows(pass, queries_, first_row, head), queries, scale_,
                                  causal_, head_rows(pass, target, first_row, head),
                                  pass.thread_scratch<float>(thread));
    });
  }

  View queries_, keys_, values_;
  Buffer target_;
  float scale_;
  bool causal_;
};

const Registration<InputAttention> input_attention("InputAttention");

}  // namespace
}  // namespace headway
