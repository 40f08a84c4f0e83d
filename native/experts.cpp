// A mixture of experts: each expert multiplies only the rows that chose it.
#include <numeric>

#include "runner.h"

namespace headway {
namespace {

struct Choice {
  int row;
  float weight;
};

std::vector<std::vector<Choice>> route(const ExpertsOp& op, Rows scores, int rows) {
  const int experts = static_cast<int>(op.gate_ups.size());
  std::vector<std::vector<Choice>> chosen(experts);
  std::vector<int> order(experts);
  for (int row = 0; row < rows; ++row) {
    float* score = scores[row];
    // NaN has no order. The row's input carries it on.
    std::replace_if(score, score + experts, [](float x) { return std::isnan(x); }, 0);
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + op.active, order.end(), [&](int a, int b) {
      return score[a] != score[b] ? score[a] > score[b] : a < b;
    });
    const auto weight = [&](int expert) { return std::exp(score[expert] - score[order[0]]); };
    float total = 0;
    for (int i = 0; i < (op.normalise ? op.active : experts); ++i) total += weight(order[i]);
    for (int i = 0; i < op.active; ++i) chosen[order[i]].push_back({row, weight(order[i]) / total});
  }
  return chosen;
}

}  // namespace

// Experts add to a row in their own order, so its sum does not depend on the other rows.
void Runner::run(const ExpertsOp& op) {
  const int width = model_.widths_[op.source];
  const Rows in = buffers_[op.source], out = buffers_[op.target];
  const Rows gathered = buffers_[op.gathered], hidden = buffers_[op.hidden];
  const auto chosen = route(op, buffers_[op.scores], rows_);
  lap("route");
  for (size_t expert = 0; expert < chosen.size(); ++expert) {
    const std::vector<Choice>& choices = chosen[expert];
    const int rows = static_cast<int>(choices.size());
    if (rows == 0) continue;
    for_each_row(rows, [&](int i) { std::copy_n(in[choices[i].row], width, gathered[i]); });
    multiply(gathered, {.matrix = &model_.matrices_[op.gate_ups[expert]],
                        .rows = rows,
                        .epilogue = Epilogue::silu_gate,
                        .out = hidden});
    multiply(hidden,
             {.matrix = &model_.matrices_[op.downs[expert]], .rows = rows, .out = gathered});
    for_each_row(rows, [&](int i) {
      float *sum = out[choices[i].row], *result = gathered[i];
      for (int at = 0; at < width; ++at) sum[at] += choices[i].weight * result[at];
      // Its padding is an input next time.
      std::fill(result + width, result + round_up(width, kRowAlignment), 0.0f);
    });
  }
}

}  // namespace headway
