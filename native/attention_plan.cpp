#include "attention_plan.h"

#include <numeric>

namespace headway {
namespace {

// Enough queries to pay for bringing a segment into the core's cache.
constexpr int kTaskQueries = 96;
constexpr int kLeastTaskQueries = 24;
constexpr int kTasksPerThread = 4;
constexpr int kMostSplitTokens = 16;
constexpr int kMostStoresAlone = 4;

// Consecutive rows that are consecutive tokens of one sequence.
struct Run {
  int first_row, start, tokens;
  const Batch::Span* span;
};

std::vector<Run> every_row(const Batch& batch) {
  std::vector<Run> runs;
  for (const Batch::Span& span : batch.spans) {
    runs.push_back({span.first_row, span.start, span.tokens, &span});
  }
  return runs;
}

std::vector<Run> output_rows(const Batch& batch) {
  std::vector<Run> runs;
  const Batch::Span* span = batch.spans.data();
  for (int row = 0; row < std::ssize(batch.outputs); ++row) {
    const int source = batch.outputs[row].row, position = batch.positions[source];
    while (source >= span->first_row + span->tokens) ++span;
    if (runs.empty() || runs.back().span != span ||
        runs.back().start + runs.back().tokens != position) {
      runs.push_back({row, position, 0, span});
    }
    ++runs.back().tokens;
  }
  return runs;
}

}  // namespace

AttentionPlan::AttentionPlan(const Batch& batch, bool selected, int cache_group,
                             const KvCache& cache, int query_heads, int threads, Scratch& partials)
    : query_heads(query_heads) {
  const int group = query_heads / cache.heads;
  const std::vector<Run> runs = selected ? output_rows(batch) : every_row(batch);
  int64_t work = 0, head_tokens = 0;
  for (const Run& run : runs) {
    head_tokens += int64_t{cache.heads} * run.tokens;
    const int seen = run.start + run.tokens - cache.first_visible(run.start);
    work += int64_t{cache.heads} * run.tokens * ceil_div(seen, kSegmentTokens);
  }
  const int64_t fair_work =
      threads == 1 ? work : ceil_div<int64_t>(work, threads * kTasksPerThread);
  const int64_t fair_tokens = head_tokens / (threads * kTasksPerThread);
  const auto queries = std::clamp<int64_t>(fair_tokens * group, kLeastTaskQueries, kTaskQueries);
  const int task_tokens = std::max(1, static_cast<int>(queries) / group);
  const int store_tokens = (fair_tokens < 4 * kTileTokens ? 1 : 4) * kTileTokens;

  std::vector<AttentionTask> whole;
  for (const Run& run : runs) {
    const int end = run.start + run.tokens;
    const int* ends = batch.two_way_ends(*run.span, cache_group);
    for (int head = 0; head < cache.heads; ++head) {
      const auto cut = [&](int from, int to) {
        const int* own_ends = ends ? ends + (from - run.span->start) : nullptr;
        const int seen = ends ? own_ends[to - from - 1] : to;
        return AttentionTask{.tiles = run.span->kv[cache_group].tiles.data(),
                             .dropped_tiles = run.span->kv[cache_group].dropped,
                             .head = head,
                             .query_heads = {head * group, (head + 1) * group},
                             .first_row = run.first_row + from - run.start,
                             .first_position = from,
                             .tokens = to - from,
                             .ends = own_ends,
                             .first_segment = cache.first_visible(from) / kSegmentTokens,
                             .end_segment = ceil_div(seen, kSegmentTokens)};
      };
      // A few tokens, such as a stream's guesses, stay together to save the job that stores.
      if (run.tokens <= std::max(task_tokens, std::min(kTaskQueries / group, kMostSplitTokens))) {
        whole.push_back(cut(run.start, end));
        whole.back().stores = true;
        continue;
      }
      for (int from = run.start; from < end; from = round_up(from + 1, store_tokens)) {
        stores.push_back(cut(from, std::min(end, round_up(from + 1, store_tokens))));
      }
      for (int from = run.start; from < end; from += task_tokens) {
        whole.push_back(cut(from, std::min(end, from + task_tokens)));
      }
    }
  }

  // With a short context and few KV heads, query heads are shared out. Their keys are stored first,
  // and are too few for that to need a job.
  const int head_parts = std::min<int64_t>(group, threads / std::max<int64_t>(work, 1));
  if (head_parts > 1 && head_tokens <= kMostStoresAlone) {
    stores_alone = true;
    for (AttentionTask task : std::exchange(whole, {})) {
      if (std::exchange(task.stores, false)) stores.push_back(task);
      for (int part = 0; part < head_parts; ++part) {
        whole.emplace_back(task).query_heads = task.query_heads.part(head_parts, part);
      }
    }
  }

  // A few tokens with a long context would leave threads idle, so their segments are shared out.
  const auto parts_of = [&](const AttentionTask& task) {
    if (task.tokens > kMostSplitTokens) return 1;
    const int64_t parts = ceil_div(int64_t{task.tokens} * task.segments(), fair_work);
    return static_cast<int>(std::min<int64_t>(parts, task.segments()));
  };
  const auto segment_floats_of = [&](const AttentionTask& task) {
    return size_t{1} * task.tokens * task.query_heads.size() * partial_floats(cache.padded_dim());
  };
  size_t floats = 0;
  for (const AttentionTask& task : whole) {
    if (parts_of(task) > 1) floats += task.segments() * segment_floats_of(task);
  }
  float* next_partials = partials.reserve<float>(floats);
  for (AttentionTask task : whole) {
    most_queries = std::max(most_queries, task.tokens * group);
    const int segments = task.segments(), parts = parts_of(task);
    if (parts == 1) {
      attends.push_back(task);
      continue;
    }
    // The last part can store the task's tokens only if no other part reads them.
    if (task.first_position / kSegmentTokens < task.end_segment - 1 && task.stores) {
      stores.push_back(task);
      task.stores = false;
    }
    const size_t segment_floats = segment_floats_of(task);
    task.partials = std::exchange(next_partials, next_partials + segments * segment_floats);
    task.combine = static_cast<int>(combines.size());
    combines.push_back(task);
    parts_.push_back(parts);
    for (int part = 0; part < parts; ++part) {
      AttentionTask& piece = attends.emplace_back(task);
      piece.first_segment += split_point(segments, parts, part);
      piece.end_segment = task.first_segment + split_point(segments, parts, part + 1);
      piece.partials += (piece.first_segment - task.first_segment) * segment_floats;
      piece.stores = task.stores && part == parts - 1;
    }
  }
  finished_parts_ = std::vector<std::atomic<int>>(combines.size());
  for (size_t i = 1; i < attends.size(); ++i) attends[i - 1].following = &attends[i];

  if (selected) return;
  std::vector<int> outputs_before(batch.tokens.size() + 1);
  for (const Batch::Wanted& output : batch.outputs) ++outputs_before[output.row + 1];
  std::partial_sum(outputs_before.begin(), outputs_before.end(), outputs_before.begin());
  for (const AttentionTask& task : attends) {
    const int first = task.first_row;
    if (task.stores || task.partials ||
        outputs_before[first + task.tokens] > outputs_before[first]) {
      attends_for_outputs.push_back(task);
    }
  }
}

bool AttentionPlan::finish_part(int combine) {
  if (++finished_parts_[combine] < parts_[combine]) return false;
  finished_parts_[combine] = 0;  // For the next layer.
  return true;
}

}  // namespace headway
