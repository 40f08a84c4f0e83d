// Rows of activations times a matrix that keeps a quantised file's own values.
//
// Each group of a row's inputs is rounded to bytes with a scale of its own. A group's sum is an
// exact integer however it is arranged, and groups add to a float total in order. So a few rows can
// read the packed codes, and many a copy that is expanded to bytes, with the same result.
#pragma once

#include "kernels/codes.h"
#include "kernels/product.h"

namespace headway {
namespace {

// A group's scale is its row's times a whole number up to this. Where products are summed in
// halves, the instruction that adds the halves multiplies by that number at no cost.
constexpr float kMostMultiplier = 32767;

// One row's inputs to one block.
template <int Group>
struct QuantInputs {
  int8_t values[kQuantBlock];
  int32_t starts[kQuantBlock / Group];       // Each group's sum begins here, to cancel the centre.
  int32_t multipliers[kQuantBlock / Group];  // One in each half, or else a float's bits.
  float sums[kQuantBlock / Group];           // Of the inputs, for the weights' offsets.
  float scale;                               // The row's. Only its first block has it.
};

// The integer arithmetic of one group of a chunk.
template <class Code, int Part>
struct GroupDot : Int8Dot {
  static constexpr int kDepth = Code::kGroup, kPhases = Code::kGroup / 4;
  static constexpr bool kInHalves = kPairsSaturate && Code::kSmall;
  static constexpr int kRows = kInHalves ? kFloatTileRows : kByteTileRows;

  static HEADWAY_INLINE Ints weights(const std::byte* chunk, int phase) {
    return Code::read(chunk, Part * kPhases + phase);
  }
#ifdef HEADWAY_SUMS_IN_HALVES
  static HEADWAY_INLINE Ints add(Ints sum, Ints w, Ints x) {
    return kInHalves ? dot_bytes_in_halves(sum, w, x) : dot_bytes(sum, w, x);
  }
#endif
  static HEADWAY_INLINE Floats total(Ints sum, Ints multiplier) {
#ifdef HEADWAY_SUMS_IN_HALVES
    if constexpr (kInHalves) return to_floats(add_halves(sum, multiplier));
#endif
    return to_floats(sum) * Floats(multiplier);
  }
};

// Lanes 0 and 2 of the result are the sums of the first and the second pair of every four lanes.
template <int Distance = kLanes / 2>
HEADWAY_INLINE Floats sum_pairs(Floats x) {
  if constexpr (Distance == 0) {
    return x;
  } else if constexpr (Distance == 2) {
    return sum_pairs<1>(x);
  } else {
    return sum_pairs<Distance / 2>(x + swap_lanes<Distance>(x, EachLane{}));
  }
}

template <int Group>
void prepare_groups(const Matrix& matrix, const float* in, int row, int rows, std::byte* prepared) {
  const Quantisation& type = matrix.quantisation;
  const bool small = has_small_levels(type.bits, type.levels);
  const uint32_t centre = centre_of(type);
  const int* order = matrix.input_order();
  const auto reach = [&](const float* values, int count) {
    return small ? largest_magnitude(values, count) : input_reach(values, count);
  };
  // In another order, any two inputs may be a pair.
  const float row_reach = (order && !small ? 2 : 1) * reach(in, matrix.inputs);
  const float row_scale = std::max(row_reach / (127 * kMostMultiplier), 1e-29f);
  const float to_multiplier = 1 / (127 * row_scale);
  float all_sums = 0;
  auto* const first_block = reinterpret_cast<QuantInputs<Group>*>(prepared) + row;
  auto* out = first_block;
  for (int first = 0; first < matrix.inputs; first += kQuantBlock, out += rows) {
    const int count = std::min(kQuantBlock, matrix.inputs - first);
    alignas(kCacheLine) float gathered[kQuantBlock];
    for (int i = 0; order && i < count; ++i) gathered[i] = in[order[first + i]];
    const float* values = order ? gathered : in + first;
    for (int at = 0, group = 0; at < count; at += Group, ++group) {
      const float least = std::ceil(reach(values + at, Group) * to_multiplier);
      const float multiplier = std::min(std::max(1.0f, least), kMostMultiplier);
      const Floats pairs = sum_pairs(
          quantise_lanes(values + at, Group, multiplier * row_scale, 0, out->values + at));
      const uint32_t low = -centre * to_integer(pairs[0]), high = -centre * to_integer(pairs[2]);
      if (kPairsSaturate && small) {
        out->starts[group] = static_cast<int32_t>((low & 0xffff) | high << 16);
        out->multipliers[group] = static_cast<int32_t>(to_integer(multiplier) * 0x10001);
      } else {
        out->starts[group] = static_cast<int32_t>(low + high);
        out->multipliers[group] = std::bit_cast<int32_t>(multiplier);
      }
      out->sums[group] = multiplier * (pairs[0] + pairs[2]);
      all_sums += pairs[0] + pairs[2];
    }
  }
  // Bytes would hide a NaN. The sums have kept it.
  first_block->scale = row_scale + 0 * all_sums;
}

inline size_t quantised_prepared_bytes(const Matrix& matrix, int rows) {
  const bool narrow = matrix.quantisation.group == 16;
  return (narrow ? sizeof(QuantInputs<16>) : sizeof(QuantInputs<32>)) * matrix.blocks * rows;
}

inline void prepare_quantised(const Matrix& matrix, const float* in, int row, int rows,
                              std::byte* prepared) {
  const auto run = matrix.quantisation.group == 16 ? prepare_groups<16> : prepare_groups<32>;
  run(matrix, in, row, rows, prepared);
}

struct CodeBlock {
  const std::byte* codes;
  const float *scales, *offsets;  // As in BlockScales.
  int inputs;
  bool has_offsets;
  uintptr_t ahead;  // Memory to fetch meanwhile, `lines` cache lines for each chunk.
  int lines;
};

// Stops GCC from loading totals early and keeping copies, for which there are no registers.
HEADWAY_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

template <class Code, int Part, int R, int V>
HEADWAY_INLINE void multiply_group(const CodeBlock& block, const std::byte* chunk,
                                   const QuantInputs<Code::kGroup>* rows, int group,
                                   float* totals) {
  using Dot = GroupDot<Code, Part>;
  Tile<Dot, R, V> tile;
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) tile.fill(r, splat(rows[r].starts[group]));
  const auto* inputs = reinterpret_cast<const int8_t*>(rows) + group * Code::kGroup;
  tile.add(chunk, inputs, sizeof *rows);

  forget_memory();
  Floats scales[V];
  HEADWAY_UNROLL
  for (int v = 0; v < V; ++v) scales[v] = load(block.scales + group * kPanel + v * kLanes);
  HEADWAY_UNROLL
  for (int r = 0; r < R; ++r) {
    const Ints multiplier = splat(rows[r].multipliers[group]);
    HEADWAY_UNROLL
    for (int v = 0; v < V; ++v) {
      float* total = totals + r * kPanel + v * kLanes;
      store(total, fma(Dot::total(tile.sums[r][v], multiplier), scales[v], load(total)));
    }
  }
}

// The offsets times the groups' sums are a small product of their own.
template <int Group, int R, int V>
HEADWAY_INLINE void add_offsets(const CodeBlock& block, const QuantInputs<Group>* rows,
                                float* totals) {
  Tile<F32Dot, R, V> tile;
  tile.load_from(totals, kPanel);
  const auto* sums = reinterpret_cast<const float*>(rows) + offsetof(QuantInputs<Group>, sums) / 4;
  for (int group = 0; group * Group < block.inputs; ++group) {
    const auto* offsets = reinterpret_cast<const std::byte*>(block.offsets + group * kPanel);
    tile.add(offsets, sums + group, sizeof *rows / 4);
  }
  tile.store_to(totals, kPanel);
}

// Adds one block of V vectors of a panel to the totals of R rows.
template <class Code, int R, int V = kTileVectors>
__attribute__((noinline)) void multiply_codes(CodeBlock block,
                                              const QuantInputs<Code::kGroup>* rows,
                                              float* totals) {
  if (block.has_offsets) add_offsets<Code::kGroup, R, V>(block, rows, totals);
  const std::byte* chunk = block.codes;
  for (int group = 0; group * Code::kGroup < block.inputs; chunk += Code::kChunkBytes) {
    for (int line = 0; line < block.lines; ++line, block.ahead += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(block.ahead), 0, 2);
    }
    multiply_group<Code, 0, R, V>(block, chunk, rows, group++, totals);
    if constexpr (Code::kGroup < kChunk) {
      multiply_group<Code, 1, R, V>(block, chunk, rows, group++, totals);
    }
  }
}

HEADWAY_INLINE void decode_block(const Quantisation& type, const std::byte* weights, int inputs,
                                 BlockScales& decoded) {
  decode_scales(type, weights, inputs, decoded);
  const float missing = missing_level(type);
  for (int group = 0; missing != 0 && group < inputs / type.group; ++group) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      float* offsets = decoded.offsets[group] + lane;
      store(offsets, fma(load(decoded.scales[group] + lane), splat(missing), load(offsets)));
    }
  }
}

// Up to this many rows read the packed codes. More share the work of expanding them first.
constexpr int kDirectRows = std::min(4, kByteTileRows);

template <class Code>
void multiply_quantised_panel(const Product& product, int panel, int first_row, int rows,
                              float* totals) {
  using Expanded = typename Code::Expanded;
  constexpr int kTileRows = GroupDot<Expanded, 0>::kRows, kChunks = kQuantBlock / kChunk;
  const Matrix& matrix = *product.matrix;
  const Quantisation& type = matrix.quantisation;
  const auto* inputs =
      reinterpret_cast<const QuantInputs<Code::kGroup>*>(product.prepared) + first_row;
  const auto* const first_block = inputs;
  const bool direct = rows <= kDirectRows;
  const int tiles = direct ? 1 : ceil_div(rows, kTileRows);
  const int block_bytes = kPanel * type.bytes(kQuantBlock);
  const int lines = ceil_div(block_bytes, kCacheLine * kChunks * tiles);
  const int whole_codes_start = kPanel * type.codes_start(kQuantBlock);
  BlockScales decoded;
  alignas(kCacheLine) std::byte bytes[kQuantBlock * kPanel];

  std::fill_n(totals, rows * kPanel, 0.0f);
  const std::byte* weights = matrix.panel_data(panel);
  for (int first = 0; first < matrix.inputs; first += kQuantBlock) {
    const int count = std::min(kQuantBlock, matrix.inputs - first);
    decode_block(type, weights, count, decoded);
    const int codes_start =
        count == kQuantBlock ? whole_codes_start : kPanel * type.codes_start(count);
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) + std::max(block_bytes, 4096);
    CodeBlock block{weights + codes_start,
                    decoded.scales[0],
                    decoded.offsets[0],
                    count,
                    type.has_offsets(),
                    ahead,
                    lines};
    if (direct) {
      with_rows<kDirectRows>(rows, [&](auto r) { multiply_codes<Code, r>(block, inputs, totals); });
    } else {
      if constexpr (Code::kBits < 8) {
        expand_codes<Code>(block.codes, count, bytes);
        block.codes = bytes;
      }
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int tile_rows = rows / tiles + (tile < rows % tiles);
        block.lines = block.ahead < ahead + block_bytes ? lines : 0;
        with_rows<kTileRows>(tile_rows, [&](auto r) {
          multiply_codes<Expanded, r>(block, inputs + row, totals + row * kPanel);
        });
        block.ahead += lines * kChunks * kCacheLine;
        row += tile_rows;
      }
    }
    weights += block_bytes;
    inputs += product.rows;
  }
  for (int row = 0; row < rows; ++row) {
    float* total = totals + row * kPanel;
    for (int at = 0; at < kPanel; at += kLanes) {
      store(total + at, load(total + at) * first_block[row].scale);
    }
    finish_row(product, panel, first_row + row, total);
  }
}

inline void multiply_quantised(const Product& product, int panel, int first_row, int end_row,
                               float* totals) {
  with_codes(product.matrix->quantisation, [&](auto code) {
    multiply_quantised_panel<decltype(code)>(product, panel, first_row, end_row - first_row,
                                             totals);
  });
}

}  // namespace
}  // namespace headway
