// Causal attention: over a layer's own keys and values, over its latents, or over another layer's.
#include "forward_pass.h"

namespace headway {
namespace {

class AttentionOp : public Op {
 protected:
  explicit AttentionOp(Fields& fields)
      : queries_(fields.view("queries")),
        target_(fields.buffer("target")),
        scale_(fields.number("scale")) {}

  // Only a latent's values may be narrower than its keys.
  void check(const KvShape& shape, std::initializer_list<View> inputs) const {
    require(is_small(queries_.heads) && shape.heads > 0 && queries_.heads % shape.heads == 0,
            "query heads must be a multiple of KV heads");
    require(queries_.head_dim == shape.head_dim,
            "queries, keys and values must have heads of one size");
    const bool is_narrower =
        target_.width < queries_.width() && target_.width % queries_.heads == 0;
    require(target_.width == queries_.width() || (shape.vectors == 1 && is_narrower),
            "attention does not fit its target");
    for (const View& view : inputs) {
      require(view.buffer != target_, "attention cannot write to a buffer that it reads");
    }
  }

  AttentionLayer common(const ForwardPass& pass) const {
    return {.cache = &pass.cache(layer_.group),
            .layer = layer_.index,
            .scale = scale_,
            .queries = pass[queries_],
            .out = {pass[target_], target_.width / queries_.heads}};
  }

  void attend(ForwardPass& pass, const AttentionLayer& layer, bool only_outputs = false) const {
    const Kernels& kernels = pass.kernels();
    AttentionPlan& plan = pass.attention_plan(layer_.group, queries_.heads);
    pass.reserve_thread_scratch(kernels.attention_scratch_bytes(*layer.cache, plan.most_queries));
    const auto run_all = [&](const std::vector<AttentionTask>& tasks, auto kernel) {
      pass.pool().for_each(static_cast<int>(tasks.size()), [&](int task, int thread) {
        kernel(layer, tasks[task], pass.thread_scratch(thread));
      });
    };
    if (layer.keys && plan.stores_alone) {
      for (const AttentionTask& task : plan.stores)
        kernels.store_kv(layer, task, pass.thread_scratch(0));
    } else if (layer.keys) {
      run_all(plan.stores, kernels.store_kv);
    }
    pass.record_time("store kv");
    const auto attend_part = [&](const AttentionLayer&, const AttentionTask& task,
                                 std::byte* scratch) {
      kernels.attend(layer, task, scratch);
      if (task.partials && plan.finish_part(task.combine)) {
        kernels.combine(layer, plan.combines[task.combine], scratch);
      }
    };
    run_all(only_outputs ? plan.attends_for_outputs : plan.attends, attend_part);
    pass.record_time("attention");
  }

  View queries_;
  Buffer target_;
  float scale_;
  KvLayer layer_;
};

// With the norms, rotation and gate that may be fused with it.
class Attention : public AttentionOp {
 public:
  Attention(Fields& fields, Model& model)
      : AttentionOp(fields),
        keys_(fields.view("keys")),
        values_(fields.view("values")),
        sinks_(fields.optional_floats("sinks", queries_.heads)),
        rotary_(fields.optional("rotary", &Fields::rotary)),
        gates_(fields.optional("gates", &Fields::view)),
        only_outputs_(fields.flag("only_outputs")) {
    const int dim = keys_.head_dim;
    if (fields.has("query_gain")) {
      query_gain_ = fields.padded_floats("query_gain", dim);
      key_gain_ = fields.padded_floats("key_gain", dim);
      epsilon_ = fields.number("epsilon");
    }
    const KvShape shape{keys_.heads, dim, 2, fields.integer("window")};
    check(shape, {queries_, keys_, values_, gates_.value_or(queries_)});
    require(values_.has_shape(keys_.heads, dim), "keys and values must have heads of one size");
    require(!rotary_ || 2 * rotary_->pairs <= dim,
            "there are more rotary dimensions than a head has");
    require(!gates_ || gates_->has_shape(queries_.heads, dim), "the gates do not fit the heads");
    layer_ = model.add_kv_layer(shape);
  }

  void run(ForwardPass& pass) const override {
    AttentionLayer layer = common(pass);
    layer.keys = pass[keys_];
    layer.values = pass[values_];
    layer.sinks = data_or_null(sinks_);
    layer.query_gain = data_or_null(query_gain_);
    layer.key_gain = data_or_null(key_gain_);
    layer.epsilon = epsilon_;
    if (rotary_) {
      layer.rotary_pairs = rotary_->pairs;
      layer.rotary = pass[*rotary_];
    }
    if (gates_) layer.gates = pass[*gates_];
    attend(pass, layer, only_outputs_ && !pass.hidden_states().keeps_every_row);
  }

 private:
  View keys_, values_;
  std::vector<float> sinks_;
  std::optional<Rotary> rotary_;
  std::optional<View> gates_;
  bool only_outputs_;
  std::vector<float> query_gain_, key_gain_;
  float epsilon_ = 0;
};

class LatentAttention : public AttentionOp {
 public:
  LatentAttention(Fields& fields, Model& model)
      : AttentionOp(fields), latents_(fields.view("latents")) {
    const KvShape shape{latents_.heads, latents_.head_dim, 1, 0};
    check(shape, {queries_, latents_});
    layer_ = model.add_kv_layer(shape);
  }

  void run(ForwardPass& pass) const override {
    AttentionLayer layer = common(pass);
    layer.keys = pass[latents_];
    attend(pass, layer);
  }

 private:
  View latents_;
};

class SharedAttention : public AttentionOp {
 public:
  SharedAttention(Fields& fields, Model& model) : AttentionOp(fields) {
    const KvShape shape{fields.integer("shared.heads"), fields.integer("shared.head_dim"),
                        fields.integer("shared.vectors"), fields.integer("shared.window")};
    check(shape, {queries_});
    layer_ = model.latest_kv_layer(shape);
  }

  void run(ForwardPass& pass) const override { attend(pass, common(pass)); }
};

const Registration<Attention> attention("FusedAttention");
const Registration<LatentAttention> latent_attention("LatentAttention");
const Registration<SharedAttention> shared_attention("SharedAttention");

}  // namespace
}  // namespace headway
