// Loops that do nothing but read, or multiply, to find the machine's limits.
#pragma once

#include "kernels/tile.h"

namespace headway {
namespace {

constexpr int kChains = 12;

// Makes the compiler believe that a value is needed.
template <class Vector>
HEADWAY_INLINE void keep(Vector value) {
  [[maybe_unused]] volatile Vector kept = value;
}

double read_memory(const std::byte* memory, size_t bytes, int streams) {
  // The odd length keeps the streams out of each other's cache sets.
  const size_t length = bytes / streams / kCacheLine * kCacheLine - 65 * kCacheLine;
  Ints sum{};
  for (size_t at = 0; at < length; at += kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(memory + stream * length + at + 4096, 0, 2);
      sum ^= load<Ints>(memory + stream * length + at);
    }
  }
  keep(sum);
  return static_cast<double>(length * streams);
}

template <class Dot>
double spin_as(const std::byte* operands, int rounds) {
  using Sum = typename Dot::Sum;
  const auto operand = Dot::weights(operands, 0);
  Sum sums[kChains];
  HEADWAY_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = load<Sum>(operands + i * sizeof(Sum));
  for (int round = 0; round < rounds; ++round) {
    HEADWAY_UNROLL
    for (int i = 0; i < kChains; ++i) {
      // Where a product takes several instructions, a constant one would be hoisted.
      sums[i] = Dot::add(sums[i], kIsInteger<Dot> ? decltype(operand)(sums[i]) : operand, operand);
    }
  }
  HEADWAY_UNROLL
  for (int i = 0; i < kChains; ++i) keep(sums[i]);
  return 2.0 * kLanes * Dot::kDepth / Dot::kPhases * kChains * rounds;
}

double spin(Format format, const std::byte* operands, int rounds) {
  return (is_integer(format) ? spin_as<Int8Dot> : spin_as<Bf16Dot>)(operands, rounds);
}

}  // namespace
}  // namespace headway
