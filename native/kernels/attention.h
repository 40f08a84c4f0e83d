// Causal attention over paged keys and values.
//
// A query's softmax is taken over each segment alone, and the segments are folded together in
// order. That is the same arithmetic for one query as for many, and for segments shared among
// threads as for one thread.
#pragma once

#include "kernels/kv_store.h"

namespace headway {
namespace {

constexpr int kSegmentTiles = kSegmentTokens / kTileTokens;
constexpr int kQueryRows = Bf16Dot::kRows;
using Operand = Bf16Dot::Input;

struct AttentionScratch {
  AttentionScratch(const KvCache& cache, int queries, std::byte* base) {
    const int dim = cache.padded_dim();
    head = take<float>(base, 2 * dim);
    scores = take<float>(base, kQueryRows * kSegmentTokens);
    weights = take<Operand>(base, kQueryRows * kSegmentTokens);
    partials = take<float>(base, kQueryRows * partial_floats(dim));
    folded = take<float>(base, queries * partial_floats(dim));
    query = take<Operand>(base, queries * dim);
    widened = take<std::byte>(base, cache.int8 || cache.is_latent() ? 4 * kSegmentTokens * dim : 0);
  }

  template <class T>
  T* take(std::byte* base, size_t count) {
    const size_t at = std::exchange(bytes, bytes + round_up<size_t>(count * sizeof(T), kCacheLine));
    return base ? reinterpret_cast<T*>(base + at) : nullptr;
  }

  size_t bytes = 0;
  float *head, *scores, *partials, *folded;
  Operand *weights, *query;
  std::byte* widened;
};

size_t attention_scratch_bytes(const KvCache& cache, int queries) {
  return AttentionScratch(cache, queries, nullptr).bytes;
}

// The tokens of a segment that a query sees.
struct Visible {
  int first, end;
};

// The tiles of one segment. Entries past the last repeat it, so whole register tiles can be read.
struct Segment {
  Segment(const AttentionLayer& layer, const AttentionTask& task, int index) {
    const int last = (task.end(task.tokens - 1) - 1) / kTileTokens;
    for (int i = 0; i < kSegmentTiles; ++i) {
      const int tile = task.tile(std::min(index * kSegmentTiles + i, last));
      tiles[i] = layer.cache->tile(layer.layer, task.head, tile);
      values[i] = tiles[i] + layer.cache->key_bytes();
    }
    count = std::min(kSegmentTiles, last + 1 - index * kSegmentTiles);
  }

  // Makes bf16 keys and values of tiles that are int8, or that hold latents.
  void expand(const KvCache& cache, std::byte* scratch) {
    const int dim = cache.padded_dim();
    const size_t key_bytes = size_t{2} * kTileTokens * dim;
    for (int i = 0; i < kSegmentTiles; ++i) {
      std::byte* out = scratch + 2 * key_bytes * std::min(i, count - 1);
      if (cache.int8) {
        key_scales[i] = reinterpret_cast<const float*>(tiles[i] + cache.scales_offset());
        if (i < count) widen_tile(cache, tiles[i], out);
        tiles[i] = out;
      }
      if (cache.is_latent() && i < count) keys_as_values(tiles[i], dim, out + key_bytes);
      values[i] = out + key_bytes;
    }
    value_scales_after = (cache.vectors - 1) * kTileTokens;
  }

  const std::byte *tiles[kSegmentTiles], *values[kSegmentTiles];
  const float* key_scales[kSegmentTiles] = {};
  int value_scales_after = 0;
  int count;
};

// Scores R queries against some of the segment's keys, fetching their values meanwhile.
template <int R, bool Fetch>
void score(const Segment& segment, Visible tokens, const Operand* query, int dim, float* scores) {
  const size_t key_bytes = size_t{2} * kTileTokens * dim;
  for (int first = tokens.first; first < tokens.end; first += kPanel) {
    const std::byte* keys[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      const int token = first + v * kLanes;
      keys[v] = segment.tiles[token / kTileTokens] + 4 * (token % kTileTokens);
    }
    Tile<Bf16Dot, R> tile{};
    for (int i = 0; i < dim; i += 2) {
      const size_t offset = size_t{2} * kTileTokens * i;
      if constexpr (Fetch) {
        HEADWAY_UNROLL
        for (int v = 0; v < kTileVectors; v += kTileTokens / kLanes) {
          __builtin_prefetch(keys[v] + key_bytes + offset, 0, 2);
        }
      }
      tile.add(keys, offset, query + i, dim);
    }
    tile.store_to(scores + first, kSegmentTokens);
  }
}

// Turns R queries' `visible` scores into weights, with zeros for the rest of `tokens`. The queries
// go side by side, so that none waits for its own maximum.
template <int R, bool Scaled>
HEADWAY_INLINE void softmax(const Segment& segment, const Visible* visible, Visible tokens, int dim,
                            const AttentionScratch& work) {
  float* const scores = work.scores;
  Operand* const weights = work.weights;
  const auto scale = [&](int token, int after) {
    return load(segment.key_scales[token / kTileTokens] + after + token % kTileTokens);
  };
  const auto for_each_vector = [&](const auto& visit) __attribute__((always_inline)) {
    for (int i = tokens.first; i < tokens.end; i += kLanes) {
      HEADWAY_UNROLL
      for (int r = 0; r < R; ++r) visit(r, i, r * kSegmentTokens + i);
    }
  };
  if constexpr (Scaled) {
    for_each_vector(
        [&](int, int i, int at) { store(scores + at, load(scores + at) * scale(i, 0)); });
  }
  Floats tops[R], totals[R] = {};
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) {
    float* row = scores + r * kSegmentTokens;
    for (int i = tokens.first; i < visible[r].first; ++i) row[i] = -kInfinity;
    for (int i = visible[r].end; i < tokens.end; ++i) row[i] = -kInfinity;
    tops[r] = splat(-kInfinity);
  }
  for_each_vector([&](int r, int, int at) { tops[r] = max(load(scores + at), tops[r]); });
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) {
    const float top = max_of(tops[r]);
    work.partials[r * partial_floats(dim) + dim] = top;
    tops[r] = splat(visible[r].end ? top : 0.0f);
  }
  for_each_vector([&](int r, int i, int at) {
    Floats weight = rough_exp2(load(scores + at) - tops[r]);
    totals[r] += weight;
    if constexpr (Scaled) weight *= scale(i, segment.value_scales_after);
    Bf16Dot::store_inputs(weights + at, weight);
  });
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) work.partials[r * partial_floats(dim) + dim + 1] = sum_of(totals[r]);
}

// Sums V vectors of value dimensions for R queries, fetching the keys of `next` meanwhile.
template <int R, int V, bool Fetch>
void sum_values(const Segment& segment, const Segment& next, Visible tokens, const Operand* weights,
                int dim, int first_dim, float* partials) {
  Tile<Bf16Dot, R, V> tile{};
  for (int first = tokens.first; first < tokens.end; first += kTileTokens) {
    const std::byte* values = segment.values[first / kTileTokens];
    const std::byte* ahead = next.tiles[first / kTileTokens];
    _Pragma("GCC unroll 1") for (int i = 0; i < kTileTokens; i += 2) {
      const size_t offset = size_t{2} * dim * i + 4 * first_dim;
      if constexpr (Fetch) {
        HEADWAY_UNROLL
        for (int at = 0; at < 4 * V * kLanes; at += kCacheLine) {
          __builtin_prefetch(ahead + offset + at, 0, 2);
        }
      }
      tile.add(values + offset, weights + first + i, kSegmentTokens);
    }
  }
  tile.store_to(partials + first_dim, partial_floats(dim));
}

inline void clear_partial(float* partial, int dim) {
  std::fill_n(partial, partial_floats(dim), 0.0f);
  partial[dim] = -kInfinity;
}

inline void fold_partial(float* into, const float* from, int dim) {
  const bool rises = from[dim] > into[dim];
  const Floats shrink = exp2(splat(-std::fabs(from[dim] - into[dim])));
  const float *higher = rises ? from : into, *lower = rises ? into : from;
  for (int i = 0; i < dim; i += kLanes) {
    store(into + i, fma(load(lower + i), shrink, load(higher + i)));
  }
  into[dim + 1] = lower[dim + 1] * shrink[0] + higher[dim + 1];
  into[dim] = higher[dim];
}

// A task's queries are numbered by token, and within a token by query head.
struct Queries {
  Queries(const AttentionLayer& layer, const AttentionTask& task)
      : cache(*layer.cache),
        task(task),
        group(task.query_heads.size()),
        count(task.tokens * group) {}

  int row(int query) const { return task.first_row + query / group; }
  int head(int query) const { return task.query_heads.first + query % group; }
  Visible visible(int query, int segment) const {
    const int position = task.first_position + query / group, base = segment * kSegmentTokens;
    const int first = std::max(0, cache.first_visible(position) - base);
    const int end = std::min(task.end(query / group) - base, kSegmentTokens);
    return first < end ? Visible{first, end} : Visible{};
  }

  const KvCache& cache;
  const AttentionTask& task;
  int group, count;
};

inline void write_result(const AttentionLayer& layer, const Queries& queries, int query,
                         float* folded) {
  const KvCache& cache = *layer.cache;
  const int dim = layer.out.stride, row = queries.row(query), head = queries.head(query);
  float* __restrict out = layer.out(row, head);
  const float top = folded[cache.padded_dim()], total = folded[cache.padded_dim() + 1];
  const float sunk = layer.sinks ? std::exp2(layer.sinks[head] * kLog2E - top) : 0;
  const float inverse = 1 / (total + sunk);
  if (cache.int8 && cache.is_latent()) spread_outliers(cache, folded);
  if (layer.gates) {
    const float* gate = layer.gates(row, head);
    for (int i = 0; i < dim; i += kLanes) {
      store(folded + i, times_sigmoid(load(folded + i), load(gate + i)));
    }
  }
  for (int i = 0; i < dim; ++i) out[i] = folded[i] * inverse;
}

// Leaves in `work.partials` the partial results of R queries over one segment.
template <int R, bool Fetch>
__attribute__((noinline)) void attend_tile(const Segment& segment, const Segment& next,
                                           const Visible* visible, const Operand* query, int dim,
                                           const AttentionScratch& work) {
  Visible tokens{kSegmentTokens, 0};
  for (int r = 0; r < R; ++r) {
    if (!visible[r].end) continue;
    tokens.first = std::min(tokens.first, visible[r].first / kPanel * kPanel);
    tokens.end = std::max(tokens.end, round_up(visible[r].end, kTileTokens));
  }
  score<R, Fetch>(segment, tokens, query, dim, work.scores);
  if (segment.key_scales[0]) {
    softmax<R, true>(segment, visible, tokens, dim, work);
  } else {
    softmax<R, false>(segment, visible, tokens, dim, work);
  }
  int at = 0;
  for (; at + kPanel <= dim; at += kPanel) {
    sum_values<R, kTileVectors, Fetch>(segment, next, tokens, work.weights, dim, at, work.partials);
  }
  for (; at < dim; at += kLanes) {
    sum_values<R, 1, Fetch>(segment, next, tokens, work.weights, dim, at, work.partials);
  }
}

void attend(const AttentionLayer& layer, const AttentionTask& task, std::byte* scratch) {
  const KvCache& cache = *layer.cache;
  const int dim = cache.padded_dim(), partial = partial_floats(dim);
  const Queries queries(layer, task);
  const AttentionScratch work(cache, queries.count, scratch);
  Segment next(layer, task, task.first_segment);
  for (int i = 0; i < std::min(next.count, 4); ++i) {
    for (size_t at = 0; at < cache.key_bytes(); at += kCacheLine) {
      __builtin_prefetch(next.tiles[i] + at, 0, 2);
    }
  }
  if (task.stores && layer.keys) store_kv(layer, task, scratch);
  for (int query = 0; query < queries.count; ++query) {
    const int row = queries.row(query);
    prepare_head(layer, row, layer.queries(row, queries.head(query)), layer.query_gain, work.head);
    for (int i = 0; i < dim; i += kLanes) {
      Bf16Dot::store_inputs(work.query + query * dim + i,
                            load(work.head + i) * (layer.scale * kLog2E));
    }
    clear_partial(work.folded + query * partial, dim);
  }

  const int tiles = ceil_div(queries.count, kQueryRows);
  const bool expands = cache.int8 || cache.is_latent();
  for (int index = task.first_segment; index < task.end_segment; ++index) {
    const bool next_task = index + 1 == task.end_segment && task.following;
    const AttentionTask& ahead = next_task ? *task.following : task;
    const int ahead_index = next_task ? ahead.first_segment : index + 1;
    Segment segment = std::exchange(next, Segment(layer, ahead, ahead_index));
    if (expands) segment.expand(cache, work.widened);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = split_point(queries.count, tiles, tile);
      const int count = split_point(queries.count, tiles, tile + 1) - first;
      Visible visible[kQueryRows];
      for (int r = 0; r < count; ++r) visible[r] = queries.visible(first + r, index);
      with_rows<kQueryRows>(count, [&](auto r) {
        const auto run = tile == 0 && !expands ? attend_tile<r, true> : attend_tile<r, false>;
        run(segment, next, visible, work.query + first * dim, dim, work);
      });
      for (int r = 0; r < count; ++r) {
        const float* result = work.partials + r * partial;
        if (task.partials) {
          const int earlier = (index - task.first_segment) * queries.count + first + r;
          std::copy_n(result, partial, task.partials + earlier * partial);
        } else if (visible[r].end) {
          fold_partial(work.folded + (first + r) * partial, result, dim);
        }
      }
    }
  }
  if (task.partials) return;
  for (int query = 0; query < queries.count; ++query) {
    write_result(layer, queries, query, work.folded + query * partial);
  }
}

// Folds the partial results that several threads left for one task.
void combine(const AttentionLayer& layer, const AttentionTask& task, std::byte* scratch) {
  const int dim = layer.cache->padded_dim();
  const Queries queries(layer, task);
  float* folded = reinterpret_cast<float*>(scratch);
  for (int query = 0; query < queries.count; ++query) {
    clear_partial(folded, dim);
    for (int index = 0; index < task.segments(); ++index) {
      if (!queries.visible(query, task.first_segment + index).end) continue;
      fold_partial(folded, task.partials + (index * queries.count + query) * partial_floats(dim),
                   dim);
    }
    write_result(layer, queries, query, folded);
  }
}

}  // namespace
}  // namespace headway
