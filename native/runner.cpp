#include "runner.h"

namespace headway {

Runner::Runner(Model& model, std::vector<int> pages, int page_tokens, bool int8_cache,
               bool shared_pool)
    : model_(model),
      pool_(*model.shared_->pool),
      state_(model.kv_shapes_, model.recurrent_floats_, {pages, page_tokens, shared_pool},
             int8_cache),
      slots_(model.vocabulary_, pages),
      pass_(model, state_) {
  require(!model.encoder_result_, "the program does not end by sampling");
}

std::vector<Output> Runner::step(const StepInput& input) {
  profile().start_step();
  const ThreadPool::Visit visit(pool_);
  const Batch batch(input, slots_, model_.vocabulary_, state_.pool(), state_.caches());
  state_.touch_ahead(batch, pool_);
  return pass_.run(batch);
}

}  // namespace headway
