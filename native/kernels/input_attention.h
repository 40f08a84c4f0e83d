// Attention within one whole input, whose keys and values last only as long as the layer.
//
// A query's result depends on its own input alone, however the queries are cut into tiles.
#pragma once

#include "kernels/tile.h"

namespace headway {
namespace {

static_assert(F32Dot::kRows <= InputHead::kMostQueryRows);

inline float* values_of(const InputHead& head) {
  return head.packed + size_t{1} * head.padded_tokens(kPanel) * head.dim;
}

void pack_input(const InputHead& head, Rows keys, Rows values) {
  const int dim = head.dim, padded = head.padded_dim();
  for (int first = 0; first < head.tokens; first += kPanel) {
    float* panel = head.packed + size_t{1} * first * dim;
    const int count = std::min(kPanel, head.tokens - first);
    if (count < kPanel) std::fill_n(panel, dim * kPanel, 0.0f);
    for (int token = 0; token < count; ++token) {
      const float* key = keys[first + token];
      for (int i = 0; i < dim; ++i) panel[i * kPanel + token] = key[i];
    }
  }
  const Rows packed{values_of(head), static_cast<size_t>(padded)};
  for (int token = 0; token < head.tokens; ++token) {
    for (int i = 0; i < padded; i += kLanes) {
      const Ints is_real = lane_numbers(EachLane{}) < dim - i;
      store(packed[token] + i, Ints(load(values[token] + i)) & is_real);
    }
  }
}

template <int R>
HEADWAY_INLINE void score_input(const InputHead& head, Rows queries, int tokens, Rows scores) {
  const auto* keys = reinterpret_cast<const std::byte*>(head.packed);
  for (int first = 0; first < tokens; first += kPanel) {
    Tile<F32Dot, R> tile{};
    for (int i = 0; i < head.dim; ++i, keys += kPanel * sizeof(float)) {
      tile.add(keys, queries.data + i, queries.stride);
    }
    tile.store_to(scores.data + first, scores.stride);
  }
}

// Turns the first `ends[r]` scores of each query into weights, and the rest of `tokens` into zeros.
template <int R>
HEADWAY_INLINE void weigh_scores(Rows scores, const int* ends, int tokens, float scale,
                                 float* totals) {
  const Floats slope = splat(scale * kLog2E);
  Floats tops[R], sums[R] = {};
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) {
    std::fill(scores[r] + ends[r], scores[r] + round_up(tokens, kLanes), -kInfinity);
    tops[r] = splat(-kInfinity);
  }
  for (int i = 0; i < tokens; i += kLanes) {
    HEADWAY_UNROLL
    for (int r = 0; r < R; ++r) tops[r] = max(load(scores[r] + i), tops[r]);
  }
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) tops[r] = -slope * max_of(tops[r]);
  for (int i = 0; i < tokens; i += kLanes) {
    HEADWAY_UNROLL
    for (int r = 0; r < R; ++r) {
      const Floats weights = rough_exp2(fma(load(scores[r] + i), slope, tops[r]));
      store(scores[r] + i, weights);
      sums[r] += weights;
    }
  }
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) totals[r] = sum_of(sums[r]);
}

// Covers the dimensions from `first` on, with the widest tiles that fit.
template <int R, int V = kTileVectors>
HEADWAY_INLINE void sum_input_values(const InputHead& head, Rows weights, int tokens, int first,
                                     Rows sums) {
  const int padded = head.padded_dim();
  for (; first + V * kLanes <= padded; first += V * kLanes) {
    const float* values = values_of(head) + first;
    Tile<F32Dot, R, V> tile{};
    for (int token = 0; token < tokens; ++token, values += padded) {
      tile.add(reinterpret_cast<const std::byte*>(values), weights.data + token, weights.stride);
    }
    tile.store_to(sums.data + first, sums.stride);
  }
  if constexpr (V > 1) sum_input_values<R, V / 2>(head, weights, tokens, first, sums);
}

template <int R>
__attribute__((noinline)) void attend_input_tile(const InputHead& head, Rows queries, int first,
                                                 float scale, bool causal, Rows out,
                                                 float* scratch) {
  const Rows scores{scratch, static_cast<size_t>(head.padded_tokens(kPanel))};
  const Rows sums{scores[R], static_cast<size_t>(head.padded_dim())};
  int ends[R];
  for (int r = 0; r < R; ++r) ends[r] = causal ? first + r + 1 : head.tokens;
  float totals[R];
  score_input<R>(head, queries.from(first), ends[R - 1], scores);
  weigh_scores<R>(scores, ends, ends[R - 1], scale, totals);
  sum_input_values<R>(head, scores, ends[R - 1], 0, sums);
  for (int r = 0; r < R; ++r) {
    const float inverse = 1 / totals[r];
    float* __restrict result = out[first + r];
    for (int i = 0; i < head.dim; ++i) result[i] = sums[r][i] * inverse;
  }
}

void attend_input(const InputHead& head, Rows queries, Range rows, float scale, bool causal,
                  Rows out, float* scratch) {
  const int tiles = ceil_div(rows.size(), F32Dot::kRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const Range own = rows.part(tiles, tile);
    with_rows<F32Dot::kRows>(own.size(), [&](auto r) {
      attend_input_tile<r>(head, queries, own.first, scale, causal, out, scratch);
    });
  }
}

}  // namespace
}  // namespace headway
