#pragma once

#include <atomic>

#include "batch.h"
#include "kernels.h"
#include "memory.h"

namespace headway {

// How a step's attention is cut into tasks. The cut never changes a result, and serves every layer.
struct AttentionPlan {
  // Once rows are `selected`, only those that yield an output are left, and nothing is stored.
  AttentionPlan(const Batch& batch, bool selected, int cache_group, const KvCache& cache,
                int query_heads, int threads, Scratch& partials);

  // Counts a part of a split task as done. Returns whether it was the last, which then combines.
  bool finish_part(int combine);

  std::vector<AttentionTask> stores;
  bool stores_alone = false;  // The calling thread does them.
  std::vector<AttentionTask> attends;
  std::vector<AttentionTask> attends_for_outputs;  // Without those that only serve other rows.
  std::vector<AttentionTask> combines;
  int query_heads;
  int most_queries = 0;

 private:
  std::vector<int> parts_;  // For each of `combines`, as are the counts.
  std::vector<std::atomic<int>> finished_parts_;
};

}  // namespace headway
