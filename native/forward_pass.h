#pragma once

#include <functional>

#include "attention_plan.h"
#include "model.h"
#include "multiplier.h"
#include "profile.h"
#include "sampler.h"
#include "state.h"

namespace headway {

// A prediction head reads the rows that its model's output head multiplies.
struct HiddenStates {
  bool keeps_every_row = false;  // Or else only those that yield an output.
  Rows last;
  int rows = 0, width = 0;
  std::vector<float> given;  // To the next step: a row for each of its tokens.
};

// Runs a model's ops over a batch, and holds what they share: buffers, threads and scratch memory.
class ForwardPass {
 public:
  // The most rows whose logits are held at once.
  static constexpr int kLogitRows = 96;

  // Is called by each task of a job with the outputs that it wrote.
  using OnOutputs = std::function<void(Range)>;

  ForwardPass(Model& model, const State& state);

  std::vector<Output> run(const Batch& batch);

  // An encoder's pass can stop and go on. It lays a batch out, and then takes any of the rows
  // through any run of ops.
  void lay_out(const Batch& batch);
  void run_part(Range ops, Range rows);

  // Logits of the last step's last kLogitRows outputs or fewer. Draws overwrite their own rows.
  std::vector<float> last_logits() const;

  HiddenStates& hidden_states() { return hidden_; }

  Profile& profile() { return profile_; }

  // The rest is for ops.
  const Kernels& kernels() const { return kernels_; }
  ThreadPool& pool() const { return pool_; }
  // How many threads work should be cut for.
  int threads() const { return pool_.shares().threads(); }
  void record_time(const char* stage, const Matrix* matrix = nullptr) {
    profile_.record(stage, matrix);
  }
  const Batch& batch() const { return *batch_; }
  int rows() const { return rows_; }
  // Ops count rows from this one of the batch.
  int first_row() const { return first_row_; }
  int token(int row) const { return batch_->tokens[first_row_ + row]; }
  int position(int row) const { return batch_->positions[first_row_ + row]; }
  int coordinate(int row, int axis) const {
    return batch_->coordinates.empty() ? position(row)
                                       : batch_->coordinates[kAxes * (first_row_ + row) + axis];
  }
  // What an image puts in this row, if any does.
  std::span<const float> embedding(int row) const {
    return batch_->embeddings.empty() ? std::span<const float>()
                                      : batch_->embeddings[first_row_ + row];
  }

  Rows all_rows(Buffer buffer) const { return buffers_[buffer.index]; }
  Rows operator[](Buffer buffer) const { return all_rows(buffer).from(first_row_); }
  Heads operator[](const View& view) const {
    const Rows whole = (*this)[view.buffer];
    return {{whole.data + view.start, whole.stride}, view.stride};
  }
  // Each row's cosines, then its sines.
  Rows operator[](Rotary rotary) const { return rotary_tables_[rotary.index].from(first_row_); }

  const KvCache& cache(int group) const { return state_.caches()[group]; }
  AttentionPlan& attention_plan(int group, int query_heads);
  const std::vector<RecurrentTask>& recurrent_tasks() const { return recurrent_tasks_; }

  // A recurrent op runs these before its tasks, and then keeps each of its inputs.
  const std::vector<Replay>& replays() const { return replays_; }
  int replayed_rows() const { return replayed_rows_; }
  void keep_guess_inputs(const KeptView& kept);

  // Has body(row, thread) called for each row, once something needs the result.
  void queue_rows(std::function<void(int, int)> body) { queued_.push_back(std::move(body)); }
  void finish_rows();

  void reserve_thread_scratch(size_t bytes);
  template <class T = std::byte>
  T* thread_scratch(int thread) const {
    return reinterpret_cast<T*>(thread_scratch_ + thread * thread_scratch_bytes_);
  }

  // Adds a product to the next call of `multiply`. Until then nothing may change its inputs or use
  // its outputs.
  void defer(Rows in, const Product& product) { deferred_.emplace_back(in, product); }
  // The deferred product that writes these rows, if it is the only one and is not a stack.
  const Product* only_deferred(Rows out) const;
  void add_product(Inputs in, const Product& product) { multiplier_.add(in, product); }
  // Runs the added products as one job.
  void multiply_added(const char* stage, const Matrix& matrix, const OnOutputs& then = nullptr);
  // The same, with the deferred products too.
  void multiply(const char* stage, const Matrix& matrix, const OnOutputs& then = nullptr);
  void multiply_deferred(const OnOutputs& then = nullptr);
  // Rows that last until the op and the work that it queues are done. An op may hold two sets.
  Rows temporary_rows(int set, int rows, int width);
  // Memory that keeps its contents from one part of a stage to the next.
  float* stage_memory(size_t floats) { return stage_memory_.reserve<float>(floats); }
  // From here on there is one row for each span.
  void keep_span_rows() { rows_ = static_cast<int>(batch_->spans.size()); }
  // From here on there is one row for each run of this many.
  void merge_rows(int count) { first_row_ /= count, rows_ /= count; }
  // From here on the step keeps only the rows that yield an output, and only in these buffers.
  void select_output_rows(const std::vector<Buffer>& buffers);
  void sample(Rows in, const Matrix& head, float soft_cap);

 private:
  template <class Body>
  void for_each_row(int rows, bool is_quick, const Body& body);
  void plan_recurrence(const Batch::Span& span);
  void prepare_inputs();
  Rows tabulate(const RotaryTable& rotary, Scratch& memory);

  Model& model_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  const State& state_;
  std::vector<Sampler> samplers_;
  Multiplier multiplier_;
  Profile profile_;
  std::vector<std::function<void(int, int)>> queued_;
  std::vector<std::pair<Rows, Product>> deferred_;

  std::vector<Scratch> buffer_memory_, rotary_memory_;
  std::vector<Rows> buffers_, rotary_tables_;
  Scratch temporary_[2];
  Scratch logit_memory_, thread_memory_, stage_memory_;
  std::vector<Scratch> partials_;  // For each KV group, as are the plans.
  std::byte* thread_scratch_ = nullptr;
  size_t thread_scratch_bytes_ = 0;
  Rows logits_;
  int logit_rows_ = 0;

  const Batch* batch_ = nullptr;
  int first_row_ = 0, rows_ = 0;
  bool selected_ = false;
  std::vector<std::optional<AttentionPlan>> plans_;
  std::vector<RecurrentTask> recurrent_tasks_;
  std::vector<Replay> replays_;
  int replayed_rows_ = 0;
  HiddenStates hidden_;
  std::vector<Output> outputs_;
};

}  // namespace headway
