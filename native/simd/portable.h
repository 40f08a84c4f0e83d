// The vector layer in the compiler's generic vectors, for any little-endian CPU.
#pragma once

namespace headway {
namespace {

constexpr int kLanes = 4;

// The register tile: this many vectors of outputs, by this many rows.
constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 2;
constexpr int kByteTileRows = 2;

// Added to each stored int8 weight, where the dot product wants one side unsigned.
constexpr int kWeightOffset = 0;

// Whether the dot product is wrong once two neighbouring inputs add up to more than 128.
constexpr bool kPairsSaturate = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// The same, for a tile's sums.
inline Floats dot_floats(Floats sum, Floats weights, Floats inputs) {
  return fma(weights, inputs, sum);
}

// Widens kLanes fp16 values.
inline Floats load_halves(const void* source) {
  uint16_t halves[kLanes];
  std::memcpy(halves, source, sizeof halves);
  const Ints bits = {halves[0], halves[1], halves[2], halves[3]};
  const Ints shifted = (bits & 0x7fff) << 13;
  const Ints not_finite = (shifted >= 0x0f800000) & 0x7f800000;
  return Floats(Ints(Floats(shifted) * 0x1p112f) | not_finite | (bits > 0x7fff) << 31);
}

// Replaces each byte, from 0 to 15, with that byte of a table repeated every 16 bytes.
inline Ints look_up_bytes(Ints table, Ints indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
  return Ints(found);
}

inline void store_low_bytes(void* target, Ints values) {
  for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(target)[i] = static_cast<int8_t>(values[i]);
}

// Adds to each lane the dot product of its four bytes. No byte is -128, so pairs fit 16 bits.
inline Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const Shorts w = Shorts(weights), x = Shorts(inputs);
  const Ints pairs = Ints((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
  return sum + (pairs << 16 >> 16) + (pairs >> 16);
}

}  // namespace
}  // namespace headway
