#pragma once

#include <array>

#include "batch.h"
#include "memory.h"
#include "recurrent.h"
#include "thread_pool.h"

namespace headway {

// The memory of every request: two KV caches and the recurrent slots.
//
// Each kind has address space for the whole budget. The scheduler keeps their sum within it, by
// releasing a page of one kind before it first uses a page of another.
class State {
 public:
  State(const std::array<KvCache, 2>& shapes, size_t slot_floats, const PoolShape& pool,
        bool int8_cache);

  const PoolShape& pool() const { return pool_; }
  const KvCache& cache(Kind kind) const { return caches_[kind]; }
  RecurrentTask task(const Batch::Span& span) const;

  void touch_ahead(const Batch& batch, ThreadPool& threads);
  void copy_slot(int from, int to);
  void release(int kind, int page);

 private:
  float* slot(int index) const;

  PoolShape pool_;
  std::array<KvCache, 2> caches_;
  std::array<size_t, kKinds> page_bytes_{};
  std::array<Mapping, kKinds> memory_;
  bool shared_;
  size_t touched_bytes_ = 0;
};

}  // namespace headway
