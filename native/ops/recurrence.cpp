// The ops whose heads each keep a decaying matrix: the gated delta rule and the selective scan.
#include "forward_pass.h"

namespace headway {
namespace {

constexpr int kPartValues = 32;

class Recurrence : public Op {
 protected:
  Recurrence(Fields& fields, Model& model)
      : queries_(fields.view("queries")),
        keys_(fields.view("keys")),
        values_(fields.view("values")),
        time_steps_(fields.view("time_steps")),
        target_(fields.buffer("target")),
        shape_{keys_.heads, values_.heads, keys_.head_dim, values_.head_dim},
        decay_rate_(fields.padded_floats("log_decay", values_.heads)),
        step_bias_(fields.padded_floats("step_bias", values_.heads)) {
    const auto [key_heads, heads, key_dim, value_dim] = shape_;
    for (float& rate : decay_rate_) rate = static_cast<float>(std::exp(double{rate}));
    require(is_small(heads) && is_small(key_dim) && is_small(value_dim) && heads % key_heads == 0,
            "the recurrence's heads are out of range");
    require(queries_.has_shape(key_heads, key_dim), "the queries do not fit the keys");
    require(time_steps_.has_shape(heads, 1), "each head needs one time step");
    require(target_.width == values_.width(), "the recurrence does not fit its target");
    for (const View& view : {queries_, keys_, values_, time_steps_}) require_unwritten(view);
    state_offset_ = model.add_recurrent_state(shape_.state_floats());
    for (const View& view : {keys_, values_, time_steps_}) {
      kept_.push_back(model.keep_for_replay(view));
    }
  }

  void require_unwritten(const View& view) const {
    require(view.buffer != target_, "the recurrence cannot write to a buffer that it reads");
  }

  DecayingLayer common(const ForwardPass& pass) const {
    return {.shape = shape_,
            .decay_rate = decay_rate_.data(),
            .step_bias = step_bias_.data(),
            .state_offset = state_offset_,
            .queries = pass[queries_],
            .keys = pass[keys_],
            .values = pass[values_],
            .time_steps = pass[time_steps_],
            .out = pass[target_]};
  }

  // Only the state matters in a replay, so its keys stand in for its queries.
  DecayingLayer common(const ForwardPass& pass, const Replay& replay, Rows unused) const {
    DecayingLayer layer = common(pass);
    layer.queries = layer.keys = replay[kept_[0]];
    layer.values = replay[kept_[1]];
    layer.time_steps = replay[kept_[2]];
    layer.out = unused.from(replay.first_output);
    return layer;
  }

  // A head's values do not depend on each other, so threads can share a head. Each then reads its
  // queries and keys again, so that is only for threads that would otherwise have no long sequence.
  int parts_of_head(const ForwardPass& pass) const {
    int longest = 1;
    for (const RecurrentTask& task : pass.recurrent_tasks())
      longest = std::max(longest, task.tokens);
    const int heads = pass.rows() / longest * shape_.value_heads;
    return std::clamp(pass.threads() / heads, 1, shape_.padded_values() / kPartValues);
  }

  // `for_replay` makes the layer for a replay, from its common part.
  template <class Layer, class ForReplay, class Kernel>
  void run_heads(ForwardPass& pass, const Layer& layer, ForReplay for_replay, Kernel kernel) const {
    const size_t most_tokens = std::max(pass.rows(), pass.replayed_rows());
    pass.reserve_thread_scratch(sizeof(float) *
                                (most_tokens * shape_.token_floats() + shape_.strip_floats()));
    const int parts = parts_of_head(pass);
    const auto for_each_head = [&](size_t sequences, const auto& body) {
      const int count = static_cast<int>(sequences);
      pass.pool().for_each(count * shape_.value_heads * parts, [&](int task, int thread) {
        const Range own =
            Range{0, shape_.padded_values() / kPartValues}.part(parts, task / count % parts);
        body(task % count, task / count / parts,
             Range{own.first * kPartValues, own.end * kPartValues},
             pass.thread_scratch<float>(thread));
      });
    };
    const Rows unused = pass.temporary_rows(0, pass.replayed_rows(), target_.width);
    for_each_head(pass.replays().size(), [&](int index, int head, Range values, float* scratch) {
      const Replay& replay = pass.replays()[index];
      kernel(for_replay(common(pass, replay, unused), replay), replay.task, head, values, scratch);
    });
    for (const KeptView& kept : kept_) pass.keep_guess_inputs(kept);
    for_each_head(pass.recurrent_tasks().size(),
                  [&](int index, int head, Range values, float* scratch) {
                    kernel(layer, pass.recurrent_tasks()[index], head, values, scratch);
                  });
    pass.record_time("recurrence");
  }

  View queries_, keys_, values_, time_steps_;
  Buffer target_;
  StateShape shape_;
  std::vector<float> decay_rate_, step_bias_;
  size_t state_offset_;
  std::vector<KeptView> kept_;
};

// With the norm and gate that may be fused with it.
class DeltaRule : public Recurrence {
 public:
  DeltaRule(Fields& fields, Model& model)
      : Recurrence(fields, model),
        betas_(fields.view("betas")),
        gates_(fields.optional("gates", &Fields::view)),
        gain_(fields.optional_floats("gain", shape_.value_dim)),
        epsilon_(gain_.empty() ? 0 : fields.number("epsilon")) {
    require(betas_.has_shape(shape_.value_heads, 1), "each head needs one beta");
    require(!gates_ || gates_->has_shape(shape_.value_heads, shape_.value_dim),
            "the gates do not fit the heads");
    for (const View& view : {betas_, gates_.value_or(betas_)}) require_unwritten(view);
    kept_.push_back(model.keep_for_replay(betas_));
  }

  void run(ForwardPass& pass) const override {
    const DeltaLayer layer{common(pass), pass[betas_], data_or_null(gain_), epsilon_,
                           gates_ ? pass[*gates_] : Heads{}};
    const auto for_replay = [&](const DecayingLayer& common, const Replay& replay) {
      return DeltaLayer{common, replay[kept_.back()], nullptr, 0, {}};
    };
    if (parts_of_head(pass) == 1)
      return run_heads(pass, layer, for_replay, pass.kernels().delta_rule);
    // The norm needs whole heads, so it joins the next job that goes by rows.
    run_heads(pass, DeltaLayer{common(pass), layer.betas, nullptr, 0, {}}, for_replay,
              pass.kernels().delta_rule);
    pass.queue_rows([this, &pass, layer](int row, int thread) {
      normalise_and_gate(pass.kernels(), layer, row, pass.thread_scratch<float>(thread));
    });
  }

 private:
  void normalise_and_gate(const Kernels& kernels, const DeltaLayer& layer, int row,
                          float* padded) const {
    const int dim = shape_.value_dim;
    for (int head = 0; head < shape_.value_heads; ++head) {
      float* out = layer.out[row] + head * dim;
      std::fill(std::copy_n(out, dim, padded), padded + shape_.padded_values(), 0.0f);
      if (layer.gain) kernels.rms_norm(padded, layer.gain, dim, layer.epsilon, padded, false);
      if (layer.gates)
        kernels.activate(Activation::silu, layer.gates(row, head), padded, dim, padded);
      std::copy_n(padded, dim, out);
    }
  }

  View betas_;
  std::optional<View> gates_;
  std::vector<float> gain_;
  float epsilon_;
};

class SelectiveScan : public Recurrence {
 public:
  SelectiveScan(Fields& fields, Model& model)
      : Recurrence(fields, model), skip_(fields.padded_floats("skip", shape_.value_heads)) {}

  void run(ForwardPass& pass) const override {
    const auto for_replay = [&](const DecayingLayer& common, const Replay&) {
      return ScanLayer{common, skip_.data()};
    };
    run_heads(pass, ScanLayer{common(pass), skip_.data()}, for_replay,
              pass.kernels().selective_scan);
  }

 private:
  std::vector<float> skip_;
};

const Registration<DeltaRule> delta_rule("FusedDeltaRule");
const Registration<SelectiveScan> selective_scan("SelectiveScan");

}  // namespace
}  // namespace headway
