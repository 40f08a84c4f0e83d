// A causal convolution along the tokens, with the silu that may be fused with it.
#include "forward_pass.h"

namespace headway {
namespace {

constexpr int kMostChannelsPerTask = 512;
constexpr int kTasksPerThread = 2;

class Convolution : public Op {
 public:
  Convolution(Fields& fields, Model& model)
      : source_(fields.view("source")),
        target_(fields.buffer("target")),
        silu_(fields.flag("silu")),
        padded_channels_(round_up(target_.width, 16)),
        bias_(fields.optional_floats("bias", target_.width)) {
    const int channels = target_.width;
    const std::vector<float> by_channel = fields.floats("weights");
    require(source_.has_shape(1, channels) && source_.buffer != target_,
            "the convolution does not fit its buffers");
    require(by_channel.size() % channels == 0 && is_small(by_channel.size() / channels),
            "the convolution's weights do not fit its channels");
    taps_ = static_cast<int>(by_channel.size() / channels);
    weights_.resize(size_t{1} * taps_ * padded_channels_);
    for (size_t i = 0; i < by_channel.size(); ++i) {
      const size_t channel = i / taps_, tap = i % taps_;
      weights_[tap * padded_channels_ + channel] = by_channel[i];
    }
    state_offset_ = model.add_recurrent_state(size_t{1} * (taps_ - 1) * padded_channels_);
    kept_ = model.keep_for_replay(source_);
  }

  // A deferred product's preparation joins the queued rows.
  bool needs_rows_done() const override { return false; }

  void run(ForwardPass& pass) const override {
    const ConvolutionLayer layer{.channels = padded_channels_,
                                 .taps = taps_,
                                 .weights = weights_.data(),
                                 .bias = data_or_null(bias_),
                                 .state_offset = state_offset_,
                                 .in = pass[source_].rows,
                                 .out = pass[target_],
                                 .silu = silu_};
    if (can_follow_product(pass)) return follow_product(pass, layer);
    pass.multiply_deferred();
    pass.finish_rows();
    const std::vector<Replay>& replays = pass.replays();
    const Rows unused = pass.temporary_rows(0, pass.replayed_rows(), target_.width);
    for_each_task(pass, replays.size(), [&](int index, int first, int end) {
      ConvolutionLayer again = layer;
      again.in = replays[index][kept_].rows;
      again.out = unused.from(replays[index].first_output);
      pass.kernels().convolve(again, replays[index].task, first, end);
    });
    pass.keep_guess_inputs(kept_);
    const std::vector<RecurrentTask>& sequences = pass.recurrent_tasks();
    for_each_task(pass, sequences.size(), [&](int index, int first, int end) {
      pass.kernels().convolve(layer, sequences[index], first, end);
    });
    pass.record_time("convolution");
  }

 private:
  // With few rows, each task of the product that writes the source has them all. Guesses have
  // inputs to keep and replay in between.
  bool can_follow_product(const ForwardPass& pass) const {
    const auto has_guesses = [](const RecurrentTask& task) { return task.guesses > 0; };
    const std::vector<RecurrentTask>& sequences = pass.recurrent_tasks();
    return pass.rows() <= ProductPlan::kStripRows && pass.only_deferred(pass[source_.buffer]) &&
           source_.start % 16 == 0 && target_.width == padded_channels_ && pass.replays().empty() &&
           std::none_of(sequences.begin(), sequences.end(), has_guesses);
  }

  // Each task of the product convolves the channels that it has just written, which saves a job.
  void follow_product(ForwardPass& pass, const ConvolutionLayer& layer) const {
    pass.multiply_deferred([&](Range outputs) {
      const int first = std::max(0, outputs.first - source_.start);
      const int end = std::min(padded_channels_, outputs.end - source_.start);
      if (first >= end) return;
      for (const RecurrentTask& sequence : pass.recurrent_tasks()) {
        pass.kernels().convolve(layer, sequence, first, end);
      }
    });
  }

  // Sequences vary fastest, so that each thread's run has its share of a long prompt.
  template <class Body>
  void for_each_task(ForwardPass& pass, size_t sequences, const Body& body) const {
    const int count = static_cast<int>(sequences);
    const int fair = round_up(ceil_div(padded_channels_, kTasksPerThread * pass.threads()), 16);
    const int channels = std::min(fair, kMostChannelsPerTask);
    pass.pool().for_each(count * ceil_div(padded_channels_, channels), [&](int task, int) {
      const int first = task / count * channels;
      body(task % count, first, std::min(padded_channels_, first + channels));
    });
  }

  View source_;
  KeptView kept_;
  Buffer target_;
  bool silu_;
  int padded_channels_;
  std::vector<float> bias_;
  int taps_;
  std::vector<float> weights_;
  size_t state_offset_;
};

const Registration<Convolution> convolution("FusedConvolution");

}  // namespace
}  // namespace headway
