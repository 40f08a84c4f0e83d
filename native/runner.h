#pragma once

#include <chrono>
#include <map>

#include "attention_plan.h"
#include "model.h"
#include "sampler.h"

namespace headway {

// Runs a model's program over a batch: one call is one whole step. Not for concurrent use.
class Runner {
 public:
  // The most rows whose logits are held at once.
  static constexpr int kLogitRows = 96;

  Runner(Model& model, int pages, int page_tokens, bool int8_cache);

  std::vector<Output> step(const std::vector<Chunk>& chunks);

  // Logits of the last step's last kLogitRows outputs or fewer. Draws overwrite their own rows.
  std::vector<float> last_logits() const;

  // Seconds spent in each stage since the last call, which also switches the timing on or off.
  std::map<std::string, double> take_profile(bool enabled);

 private:
  using Clock = std::chrono::steady_clock;

  void lay_out(const Batch& batch);
  void touch_cache_ahead(const Batch& batch);
  void run(const EmbedOp& op);
  void run(const NormOp& op);
  void run(const LinearOp& op);
  void run(const AttentionOp& op);
  void run(const SelectOp& op);
  void run(const SampleOp& op);
  void multiply(Rows in, Product product);
  template <class Body>
  void for_each_row(int rows, const Body& body);
  void reserve_thread_scratch(size_t bytes);
  void lap(const char* stage, const Matrix* matrix = nullptr);

  Model& model_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int pages_;
  int page_tokens_;
  KvCache cache_;
  Mapping cache_memory_;
  size_t touched_bytes_ = 0;
  std::vector<Sampler> samplers_;

  std::vector<Scratch> buffer_memory_;
  std::vector<Rows> buffers_;  // The program's, then one for each rotary table.
  Scratch prepared_, partials_, logit_memory_, thread_memory_;
  std::byte* thread_scratch_ = nullptr;
  size_t thread_scratch_bytes_ = 0;
  Rows logits_;
  int logit_rows_ = 0;

  const Batch* batch_ = nullptr;
  int rows_ = 0;
  std::optional<AttentionPlan> plan_;
  std::vector<Output> outputs_;

  bool profiling_ = false;
  Clock::time_point lap_start_;
  std::map<std::string, double> profile_;
};

}  // namespace headway
