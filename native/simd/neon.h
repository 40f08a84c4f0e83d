// The vector layer on NEON with dot products. simd/portable.h says what each name means.
#pragma once

namespace headway {
namespace {

constexpr int kLanes = 4;
constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 5;
constexpr int kByteTileRows = 5;
constexpr int kWeightOffset = 0;
constexpr bool kPairsSaturate = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats dot_floats(Floats sum, Floats weights, Floats inputs) {
  return fma(weights, inputs, sum);
}

inline Floats load_halves(const void* source) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(source))));
}

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

inline void store_low_bytes(void* target, Ints values) {
  const int32_t word = look_up_bytes(values, Ints{} + 0x0c080400)[0];
  std::memcpy(target, &word, sizeof word);
}

// In assembly because some compilers hide the intrinsic unless the whole file targets it.
inline Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(inputs));
  return sum;
}

}  // namespace
}  // namespace headway
