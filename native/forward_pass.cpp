#include "forward_pass.h"

namespace headway {
namespace {

// Up to this many rows, or floats in rows of any width, are quicker done at once than handed to
// other threads.
constexpr int kQuickRows = 4;
constexpr size_t kQuickFloats = 16384;

constexpr int kRowsPerTask = 2;
constexpr int kRowTasksPerThread = 8;

// The extra cache line keeps rows whose size is a power of two out of each other's cache sets.
Rows reserve_rows(Scratch& memory, int rows, int width) {
  const size_t stride = round_up(width, kRowAlignment) + kCacheLine / sizeof(float);
  return {memory.reserve<float>(rows * stride), stride};
}

// A product reads its inputs' padding, where wider rows or an earlier NaN may have left something.
Rows reserve_clean_rows(Scratch& memory, int rows, int width) {
  const Rows reserved = reserve_rows(memory, rows, width);
  for (int row = 0; row < rows; ++row) {
    std::fill(reserved[row] + width, reserved[row] + round_up(width, kRowAlignment), 0.0f);
  }
  return reserved;
}

}  // namespace

ForwardPass::ForwardPass(Model& model, const State& state)
    : model_(model),
      kernels_(model.kernels_),
      pool_(*model.shared_->pool),
      state_(state),
      multiplier_(kernels_),
      profile_(pool_),
      buffer_memory_(model.widths_.size()),
      rotary_memory_(model.rotaries_.size()),
      buffers_(buffer_memory_.size()),
      rotary_tables_(rotary_memory_.size()),
      partials_(state.caches().size()),
      plans_(partials_.size()) {
  require(model.complete_, "the program does not end by sampling");
  if (model.encoder_result_) return;
  samplers_.reserve(pool_.size());
  for (int thread = 0; thread < pool_.size(); ++thread) {
    samplers_.emplace_back(kernels_, model.vocabulary_);
  }
}

std::vector<Output> ForwardPass::run(const Batch& batch) {
  lay_out(batch);
  run_part({0, static_cast<int>(model_.ops_.size())}, {0, rows_});
  return std::move(outputs_);
}

void ForwardPass::run_part(Range ops, Range rows) {
  // What the layout has queued is for every row.
  if (rows.size() != rows_) finish_rows();
  first_row_ = rows.first;
  rows_ = rows.size();
  for (int index = ops.first; index < ops.end && rows_ > 0; ++index) {
    const Op& op = *model_.ops_[index];
    if (op.needs_rows_done()) finish_rows();
    op.run(*this);
  }
  finish_rows();
}

void ForwardPass::lay_out(const Batch& batch) {
  batch_ = &batch;
  first_row_ = 0;
  rows_ = static_cast<int>(batch.tokens.size());
  logit_rows_ = 0;
  selected_ = false;
  queued_.clear();
  deferred_.clear();
  multiplier_.clear();
  for (auto& plan : plans_) plan.reset();
  recurrent_tasks_.clear();
  replays_.clear();
  replayed_rows_ = hidden_.rows = 0;
  for (const Batch::Span& span : batch.spans) {
    if (state_.has_recurrent_state()) plan_recurrence(span);
  }
  outputs_.assign(batch.outputs.size(), {});
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const int side = i < model_.first_merged_buffer_ ? 1 : model_.merged_side_;
    buffers_[i] = reserve_clean_rows(buffer_memory_[i], rows_ / (side * side), model_.widths_[i]);
  }
  for (size_t i = 0; i < rotary_tables_.size(); ++i) {
    rotary_tables_[i] = tabulate(model_.rotaries_[i], rotary_memory_[i]);
  }
  record_time("layout");
}

void ForwardPass::plan_recurrence(const Batch::Span& span) {
  const RecurrentTask& task = recurrent_tasks_.emplace_back(state_.task(span));
  Slot& slot = *span.slot;
  const size_t width = model_.kept_floats_, rows = std::max(span.guesses, span.replayed);
  if (rows == 0) slot.guess_inputs = std::vector<float>();
  if (rows * width > slot.guess_inputs.size()) slot.guess_inputs.resize(rows * width);
  slot.first_guess = span.start + span.tokens - span.guesses;
  slot.guesses = span.guesses;
  if (span.replayed == 0) return;
  const RecurrentTask replay{0, span.replayed, false, task.state};
  replays_.push_back({replay, {slot.guess_inputs.data(), width}, replayed_rows_});
  replayed_rows_ += span.replayed;
}

void ForwardPass::keep_guess_inputs(const KeptView& kept) {
  const Heads heads = (*this)[kept.view];
  for (const Batch::Span& span : batch_->spans) {
    const int first_row = span.first_row + span.tokens - span.guesses;
    for (int guess = 0; guess < span.guesses; ++guess) {
      float* out = &span.slot->guess_inputs[guess * model_.kept_floats_ + kept.offset];
      for (int head = 0; head < kept.view.heads; ++head) {
        out = std::copy_n(heads(first_row + guess, head), kept.view.head_dim, out);
      }
    }
  }
}

Rows ForwardPass::tabulate(const RotaryTable& rotary, Scratch& memory) {
  const int pairs = static_cast<int>(rotary.frequencies.size());
  const Rows table = reserve_rows(memory, rows_, 2 * pairs);
  queue_rows([this, &rotary, table, pairs](int row, int) {
    for (int i = 0; i < pairs; ++i) {
      const int place = rotary.axes.empty() ? position(row) : coordinate(row, rotary.axes[i]);
      const float angle = place * rotary.frequencies[i];
      table[row][i] = rotary.scale * std::cos(angle);
      table[row][pairs + i] = rotary.scale * std::sin(angle);
    }
  });
  return table;
}

void ForwardPass::reserve_thread_scratch(size_t bytes) {
  thread_scratch_bytes_ = std::max(thread_scratch_bytes_, round_up<size_t>(bytes, 4096));
  thread_scratch_ = thread_memory_.reserve(thread_scratch_bytes_ * pool_.size());
}

template <class Body>
void ForwardPass::for_each_row(int rows, bool is_quick, const Body& body) {
  const int tasks =
      is_quick ? 1 : std::min(ceil_div(rows, kRowsPerTask), kRowTasksPerThread * threads());
  pool_.for_each(tasks, [&](int task, int thread) {
    const Range own = Range{0, rows}.part(tasks, task);
    for (int row = own.first; row < own.end; ++row) body(row, thread);
  });
}

void ForwardPass::finish_rows() {
  if (queued_.empty()) return;
  for_each_row(rows_, rows_ <= kQuickRows, [&](int row, int thread) {
    for (const auto& body : queued_) body(row, thread);
  });
  queued_.clear();
  record_time("rows");
}

const Product* ForwardPass::only_deferred(Rows out) const {
  if (deferred_.size() != 1) return nullptr;
  const Product& product = deferred_[0].second;
  return product.out.data == out.data && product.matrix->parts.empty() ? &product : nullptr;
}

void ForwardPass::prepare_inputs() {
  if (multiplier_.goes_by_row(rows_)) {
    queue_rows([this](int row, int) { multiplier_.prepare_row(row); });
    return finish_rows();
  }
  finish_rows();
  const std::vector<Multiplier::Row> rows = multiplier_.rows_to_prepare();
  for_each_row(static_cast<int>(rows.size()), multiplier_.floats_to_prepare() <= kQuickFloats,
               [&](int row, int) { multiplier_.prepare(rows[row]); });
  record_time("rows");
}

void ForwardPass::multiply_added(const char* stage, const Matrix& matrix, const OnOutputs& then) {
  multiplier_.plan(pool_.shares());
  // The caller prepares a few rows alone. Memory would be idle meanwhile.
  if (rows_ <= kQuickRows && !pool_.is_tracing()) {
    for (int thread = 1; thread < threads(); ++thread) {
      pool_.fetch_ahead(thread, multiplier_.first_weights(thread));
    }
  }
  prepare_inputs();
  reserve_thread_scratch(multiplier_.scratch_bytes());
  pool_.for_each_in(multiplier_.runs(), [&](int task, int owner, int thread) {
    const Range outputs = multiplier_.multiply(task, owner, thread_scratch<float>(thread));
    if (then) then(outputs);
  });
  const std::vector<Multiplier::Row> rows = multiplier_.rows_to_finish();
  for_each_row(static_cast<int>(rows.size()), rows.size() <= kQuickRows,
               [&](int row, int) { multiplier_.finish(rows[row]); });
  multiplier_.clear();
  record_time(stage, &matrix);
}

void ForwardPass::multiply(const char* stage, const Matrix& matrix, const OnOutputs& then) {
  for (const auto& [in, product] : deferred_) multiplier_.add({in}, product);
  deferred_.clear();
  multiply_added(stage, matrix, then);
}

void ForwardPass::multiply_deferred(const OnOutputs& then) {
  if (!deferred_.empty()) multiply("linear", *deferred_[0].second.matrix, then);
}

Rows ForwardPass::temporary_rows(int set, int rows, int width) {
  return reserve_clean_rows(temporary_[set], rows, width);
}

AttentionPlan& ForwardPass::attention_plan(int group, int query_heads) {
  std::optional<AttentionPlan>& plan = plans_[group];
  if (!plan || plan->query_heads != query_heads) {
    plan.emplace(*batch_, selected_, group, cache(group), query_heads, threads(), partials_[group]);
  }
  return *plan;
}

void ForwardPass::select_output_rows(const std::vector<Buffer>& buffers) {
  if (hidden_.keeps_every_row) return;
  rows_ = static_cast<int>(batch_->outputs.size());
  selected_ = true;
  for (auto& plan : plans_) plan.reset();
  const auto select = [&](Rows rows) {
    for (int row = 0; row < rows_; ++row) {
      const int source = batch_->outputs[row].row;
      if (source != row) std::copy_n(rows[source], rows.stride, rows[row]);
    }
  };
  for (Buffer buffer : buffers) select((*this)[buffer]);
  for (Rows table : rotary_tables_) select(table);
  record_time("select");
}

void ForwardPass::sample(Rows in, const Matrix& head, float soft_cap) {
  hidden_.last = in;
  hidden_.rows = rows_;
  hidden_.width = head.inputs;
  if (hidden_.keeps_every_row) {
    rows_ = static_cast<int>(batch_->outputs.size());
    in = temporary_rows(0, rows_, head.inputs);
    for (int row = 0; row < rows_; ++row) {
      std::copy_n(hidden_.last[batch_->outputs[row].row], head.inputs, in[row]);
    }
  }
  logits_ = reserve_rows(logit_memory_, std::min(rows_, kLogitRows), head.outputs);
  for (int first = 0; first < rows_; first += kLogitRows) {
    logit_rows_ = std::min(kLogitRows, rows_ - first);
    add_product({in.from(first)}, {.matrix = &head, .rows = logit_rows_, .out = logits_});
    multiply("linear", head);
    pool_.for_each(logit_rows_, [&](int row, int thread) {
      const int blocks = ceil_div(head.outputs, kRowAlignment);
      if (soft_cap > 0) kernels_.soft_cap(logits_[row], blocks, soft_cap);
      outputs_[first + row] = samplers_[thread].run(logits_[row], batch_->outputs[first + row]);
    });
    record_time("sample");
  }
}

std::vector<float> ForwardPass::last_logits() const {
  std::vector<float> logits;
  for (int row = 0; row < logit_rows_; ++row) {
    logits.insert(logits.end(), logits_[row], logits_[row] + model_.vocabulary_);
  }
  return logits;
}

}  // namespace headway
