// The first and last steps of a product, whatever the matrix's format.
#pragma once

#include "kernels/tile.h"

namespace headway {
namespace {

// What must fit in a byte. For normally distributed inputs, making room for the sums of pairs costs
// a third of a bit, where halving every input would cost a whole one.
HEADWAY_INLINE float input_reach(const float* values, int count) {
  if constexpr (!kPairsSaturate) return largest_magnitude(values, count);
  Floats largest{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i);
    largest = max(max(abs(x), abs(x + swap_lanes<1>(x, EachLane{}))), largest);
  }
  return max_of(largest);
}

HEADWAY_INLINE void finish_row(const Product& product, int panel, int row, const float* totals,
                               Range vectors = {0, kTileVectors}) {
  Floats sums[kTileVectors] = {};
  for (int v = vectors.first; v < vectors.end; ++v) {
    sums[v] = load(totals + v * kLanes);
    if (product.bias) sums[v] += load(product.bias + panel * kPanel + v * kLanes);
  }
  if (product.epilogue == Epilogue::gate) {
    float* out = product.out[row] + panel * kPanel / 2;
    for (int v = 0; v < kTileVectors / 2; ++v) {
      store(out + v * kLanes, gated(product.activation, sums[v], sums[v + kTileVectors / 2]));
    }
    return;
  }
  float* out = product.out[row] + panel * kPanel + vectors.first * kLanes;
  for (int v = vectors.first; v < vectors.end; ++v, out += kLanes) {
    if (product.epilogue == Epilogue::activate) sums[v] = activated(product.activation, sums[v]);
    store(out, product.epilogue == Epilogue::add ? sums[v] + load(out) : sums[v]);
  }
}

}  // namespace
}  // namespace headway
