#pragma once

#include "forward_pass.h"

namespace headway {

// A model with its requests' state: one call is one whole step. Not for concurrent use.
class Runner {
 public:
  static constexpr int kLogitRows = ForwardPass::kLogitRows;

  // `pages` is the most that each cache group can have.
  Runner(Model& model, std::vector<int> pages, int page_tokens, bool int8_cache, bool shared_pool);

  void copy_page(int group, int from, int to) { state_.copy_page(group, from, to); }
  void release_page(int group, int page) { state_.release_page(group, page); }

  void assign(int slot, Sampling sampling, std::vector<int> history) {
    slots_.assign(slot, std::move(sampling), std::move(history));
  }

  std::vector<Output> step(const StepInput& input);

  HiddenStates& hidden_states() { return pass_.hidden_states(); }
  std::vector<float> last_logits() const { return pass_.last_logits(); }
  Profile& profile() { return pass_.profile(); }

 private:
  Model& model_;
  ThreadPool& pool_;
  State state_;
  Slots slots_;
  ForwardPass pass_;
};

}  // namespace headway
