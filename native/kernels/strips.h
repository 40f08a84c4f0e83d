// Part of a panel for a few rows, so that a matrix with few panels still has work for many threads.
//
// A strip is the outputs of one vector. Each sums its inputs exactly as it does in a whole panel.
#pragma once

#include "kernels/linear.h"

namespace headway {
namespace {

template <class Dot, int V>
void multiply_strips_as(const Product& product, int panel, int row, int first_strip,
                        float* totals) {
  constexpr int kStripBytes = kLanes * Dot::kLaneBytes;
  const Matrix& matrix = *product.matrix;
  const auto* block = reinterpret_cast<const InputBlock<Dot>*>(product.prepared) + row;
  const std::byte* weights = matrix.panel_data(panel);
  // Scales lie between groups, so only a whole block ahead is sure to be in the same strips.
  const size_t lead = matrix.bytes_before(matrix.block);
  Floats sums[V] = {};
  Tile<Dot, 1, V> tile{};
  for (int first = 0; first < matrix.depth; first += matrix.block, block += product.rows) {
    const int count = std::min(matrix.block, matrix.depth - first);
    for (int at = 0, group = 0; at < count; ++group) {
      if constexpr (kIsInteger<Dot>) tile.fill(0, splat(kWeightOffset ? block->offsets[group] : 0));
      for (const int end = std::min(count, at + matrix.group); at < end; at += Dot::kDepth) {
        const std::byte* own = weights + first_strip * kStripBytes;
        Prefetcher<ceil_div(V * kStripBytes, kCacheLine)>{reinterpret_cast<uintptr_t>(own) + lead,
                                                          kCacheLine}
            .advance();
        tile.add(own, block->values + at, 0);
        weights += kPanel * Dot::kLaneBytes;
      }
      HEADWAY_UNROLL
      for (int v = 0; v < V; ++v) {
        if constexpr (kIsInteger<Dot>) {
          const Floats scales = load_bf16(weights + 2 * kLanes * (first_strip + v));
          sums[v] = fma(to_floats(tile.sums[0][v]), scales * block->scales[group], sums[v]);
        } else {
          sums[v] = tile.sums[0][v];
        }
      }
      if constexpr (kIsInteger<Dot>) weights += 2 * kPanel;
    }
  }
  for (int v = 0; v < V; ++v) store(totals + (first_strip + v) * kLanes, sums[v]);
}

// Each strip decodes all of a block's scales, which are a small part of it.
template <class Code>
void multiply_code_strips(const Product& product, int panel, Range strips, float* totals) {
  const Matrix& matrix = *product.matrix;
  const Quantisation& type = matrix.quantisation;
  const auto* const first_block =
      reinterpret_cast<const QuantInputs<Code::kGroup>*>(product.prepared);
  const int block_bytes = kPanel * type.bytes(kQuantBlock);
  BlockScales decoded;
  std::fill_n(totals, product.rows * kPanel, 0.0f);
  for (int index = 0; index < matrix.blocks; ++index) {
    const int count = std::min(kQuantBlock, matrix.inputs - index * kQuantBlock);
    const std::byte* weights = matrix.panel_data(panel) + index * block_bytes;
    decode_block(type, weights, count, decoded);
    for (int lane = strips.first * kLanes; lane < strips.end * kLanes; lane += kLanes) {
      const std::byte* codes = weights + kPanel * type.codes_start(count) + 4 * lane;
      Prefetcher<kQuantBlock / kChunk * Code::kBits>{
          reinterpret_cast<uintptr_t>(codes) + block_bytes, kWordPlane}
          .advance();
      const CodeBlock block{codes, decoded.scales[0] + lane, decoded.offsets[0] + lane,
                            count, type.has_offsets(),       0,
                            0};
      for (int row = 0; row < product.rows; ++row) {
        multiply_codes<Code, 1, 1>(block, first_block + index * product.rows + row,
                                   totals + row * kPanel + lane);
      }
    }
  }
  for (int row = 0; row < product.rows; ++row) {
    float* total = totals + row * kPanel;
    for (int at = 0; at < kPanel; at += kLanes)
      store(total + at, load(total + at) * first_block[row].scale);
    finish_row(product, panel, row, total, strips);
  }
}

void multiply_strips(const Product& product, int panel, Range strips, float* totals) {
  if (product.matrix->format == Format::quantised) {
    return with_codes(product.matrix->quantisation, [&](auto code) {
      multiply_code_strips<decltype(code)>(product, panel, strips, totals);
    });
  }
  for (int row = 0; row < product.rows; ++row) {
    with_format(product.matrix->format, [&](auto dot) {
      with_rows<kTileVectors - 1>(strips.size(), [&](auto count) {
        multiply_strips_as<decltype(dot), count>(product, panel, row, strips.first, totals);
      });
    });
    finish_row(product, panel, row, totals, strips);
  }
}

}  // namespace
}  // namespace headway
