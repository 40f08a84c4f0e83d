// A mixture of experts: each expert multiplies only the rows that chose it.
#include <numeric>

#include "forward_pass.h"

namespace headway {
namespace {

struct Choice {
  int expert;
  int row;
  float weight;
};

// An expert's result for a row.
struct Term {
  const float* result;
  float weight;
};

class Experts : public Op {
 public:
  Experts(Fields& fields, Model&)
      : source_(fields.buffer("source")),
        choices_(fields.buffer("choices")),
        weights_(fields.buffer("weights")),
        target_(fields.buffer("target")),
        gate_ups_(fields.list("gate_ups", &Fields::biased_matrix)),
        downs_(fields.list("downs", &Fields::biased_matrix)),
        activation_(fields.activation("activation")),
        accumulate_(fields.flag("accumulate")) {
    require(!downs_.empty() && gate_ups_.size() == downs_.size(), "each expert needs two matrices");
    require(weights_.width == choices_.width, "the choices do not fit their weights");
    require(target_.width == source_.width && target_ != source_,
            "the experts need a target of their source's width, and not the source itself");
    const int width = source_.width, inner = downs_[0].inputs;
    for (const Matrix& gate_up : gate_ups_) {
      require(gate_up.inputs == width && gate_up.outputs == inner,
              "an expert does not fit its buffers");
    }
    for (const Matrix& down : downs_) {
      require(!down.gated && down.inputs == inner && down.outputs == width,
              "an expert does not fit its buffers");
    }
  }

  // Every choice is a row of two grouped products, so each chosen expert is read once.
  void run(ForwardPass& pass) const override {
    const int active = choices_.width, count = pass.rows() * active, width = source_.width;
    const std::vector<Choice> choices = sorted_choices(pass);
    const Rows hidden = pass.temporary_rows(0, count, downs_[0].inputs);
    const Rows results = pass.temporary_rows(1, count, width);
    std::vector<const float*> source_rows(count);
    std::vector<Term> terms(count);
    std::vector<int> placed(pass.rows());
    std::vector<Range> groups;  // The choices of each chosen expert.
    for (int i = 0; i < count; ++i) {
      const auto [expert, row, weight] = choices[i];
      if (i == 0 || expert != choices[i - 1].expert) groups.push_back({i, i});
      ++groups.back().end;
      source_rows[i] = pass[source_][row];
      terms[row * active + placed[row]++] = {results[i], weight};
    }
    pass.record_time("route");

    for (Range group : groups) {
      const BiasedMatrix& gate_up = gate_ups_[choices[group.first].expert];
      pass.add_product({.listed = &source_rows[group.first]},
                       {.matrix = &gate_up,
                        .rows = group.size(),
                        .bias = gate_up.bias(),
                        .epilogue = gate_up.gated ? Epilogue::gate : Epilogue::activate,
                        .activation = activation_,
                        .out = hidden.from(group.first)});
    }
    pass.multiply_added("grouped", gate_ups_[0]);
    for (Range group : groups) {
      const BiasedMatrix& down = downs_[choices[group.first].expert];
      pass.add_product({hidden.from(group.first)}, {.matrix = &down,
                                                    .rows = group.size(),
                                                    .bias = down.bias(),
                                                    .out = results.from(group.first)});
    }
    // A shared expert's last product, if one was deferred, has panels like these.
    pass.multiply("grouped", downs_[0]);
    // Experts add to a row in their own order, so its sum does not depend on the other rows.
    pass.queue_rows([=, this, &pass, sums = pass[target_], terms = std::move(terms)](int row, int) {
      if (!accumulate_) std::fill_n(sums[row], width, 0.0f);
      for (const Term& term : std::span(terms).subspan(row * active, active)) {
        pass.kernels().add_scaled(term.result, term.weight, width, sums[row]);
      }
    });
  }

 private:
  // By expert, and then by row. One thread does this, so it counts instead of comparing.
  std::vector<Choice> sorted_choices(const ForwardPass& pass) const {
    const Rows experts = pass[choices_], weights = pass[weights_];
    std::vector<int> starts(downs_.size() + 1);
    for (int row = 0; row < pass.rows(); ++row) {
      for (float expert : std::span(experts[row], choices_.width)) {
        require(expert >= 0 && expert < downs_.size(), "a row chose an expert that does not exist");
        ++starts[static_cast<int>(expert) + 1];
      }
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Choice> choices(starts.back());
    for (int row = 0; row < pass.rows(); ++row) {
      for (int i = 0; i < choices_.width; ++i) {
        const int expert = static_cast<int>(experts[row][i]);
        choices[starts[expert]++] = {expert, row, weights[row][i]};
      }
    }
    return choices;
  }

  Buffer source_, choices_, weights_, target_;
  std::vector<BiasedMatrix> gate_ups_, downs_;
  Activation activation_;
  bool accumulate_;
};

const Registration<Experts> experts("Experts");

}  // namespace
}  // namespace headway
