// Chooses each row's experts, and weighs them by the softmax or the sigmoids of their scores.
#include <numeric>

#include "forward_pass.h"

namespace headway {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// Puts the places of the `count` highest values first in `ranked`. Ties go to the earlier place.
void rank(std::span<const float> values, int count, int* ranked) {
  std::iota(ranked, ranked + values.size(), 0);
  std::partial_sort(ranked, ranked + count, ranked + values.size(), [&](int a, int b) {
    return values[a] != values[b] ? values[a] > values[b] : a < b;
  });
}

// NaN has no order. The row's input carries it on.
float ordered(float value) { return std::isnan(value) ? 0 : value; }

class Route : public RowOp {
 public:
  Route(Fields& fields, Model&)
      : scores_(fields.buffer("scores")),
        choices_(fields.buffer("choices")),
        weights_(fields.buffer("weights")),
        normalise_(fields.flag("normalise")),
        sigmoid_(fields.flag("sigmoid")),
        bias_(fields.optional_floats("bias", scores_.width)),
        groups_(fields.integer("groups")),
        chosen_groups_(fields.integer("chosen_groups")),
        scale_(fields.number("scale")),
        expert_scales_(fields.optional_floats("expert_scales", scores_.width)) {
    require(choices_.width <= scores_.width && weights_.width == choices_.width,
            "the choices do not fit the scores or the weights");
    require(chosen_groups_ > 0 && chosen_groups_ <= groups_ && scores_.width % groups_ == 0 &&
                (groups_ == 1 || scores_.width > groups_),
            "the groups do not fit the experts");
    scratch_floats_ = size_t{4} * scores_.width;
  }

 private:
  void run_row(const ForwardPass& pass, int row, float* scratch) const override {
    const int experts = scores_.width, active = choices_.width;
    float *scores = scratch, *merits = scratch + experts;
    int* ranked = reinterpret_cast<int*>(scratch + 3 * experts);
    const Activation activation = sigmoid_ ? Activation::sigmoid : Activation::identity;
    pass.kernels().activate(activation, pass[scores_][row], nullptr, experts, scores);
    for (int i = 0; i < experts; ++i)
      merits[i] = ordered(scores[i] + (bias_.empty() ? 0 : bias_[i]));
    if (chosen_groups_ < groups_) keep_best_groups(merits, scratch + 2 * experts, ranked);
    rank({merits, merits + experts}, active, ranked);

    const auto weight = [&](int place) {
      const float score = scores[ranked[place]];
      return sigmoid_ ? score : std::exp(score - scores[ranked[0]]);
    };
    const int summed = normalise_ ? active : sigmoid_ ? 0 : experts;
    float total = summed ? 1e-20f : 1;
    for (int place = 0; place < summed; ++place) total += weight(place);
    for (int place = 0; place < active; ++place) {
      const float own_scale = expert_scales_.empty() ? 1 : expert_scales_[ranked[place]];
      pass[choices_][row][place] = static_cast<float>(ranked[place]);
      pass[weights_][row][place] = weight(place) / total * scale_ * own_scale;
    }
  }

  // A group is as good as its two best experts together.
  void keep_best_groups(float* merits, float* group_merits, int* ranked) const {
    const int size = scores_.width / groups_;
    for (int group = 0; group < groups_; ++group) {
      const float* own = merits + group * size;
      rank({own, own + size}, 2, ranked);
      group_merits[group] = ordered(own[ranked[0]] + own[ranked[1]]);
    }
    rank({group_merits, group_merits + groups_}, chosen_groups_, ranked);
    for (int place = chosen_groups_; place < groups_; ++place) {
      std::fill_n(merits + ranked[place] * size, size, kLowest);
    }
  }

  Buffer scores_, choices_, weights_;
  bool normalise_, sigmoid_;
  std::vector<float> bias_;
  int groups_, chosen_groups_;
  float scale_;
  std::vector<float> expert_scales_;
};

const Registration<Route> route("Route");

}  // namespace
}  // namespace headway
