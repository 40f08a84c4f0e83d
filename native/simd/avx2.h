// The vector layer on AVX2, and with AVX-VNNI if HEADWAY_VNNI is defined.
// simd/portable.h says what each name means.
#pragma once

namespace headway {
namespace {

constexpr int kLanes = 8;
constexpr int kTileVectors = 2;
constexpr int kFloatTileRows = 6;
constexpr int kWeightOffset = 128;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// In assembly because GCC otherwise moves a tile's sums between registers until they spill.
inline Floats dot_floats(Floats sum, Floats weights, Floats inputs) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
  return sum;
}

inline Floats load_halves(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

inline void store_low_bytes(void* target, Ints values) {
  const Ints gathered = look_up_bytes(values, Ints{} + 0x0c080400);
  const int32_t words[] = {gathered[0], gathered[4]};
  std::memcpy(target, words, sizeof words);
}

#ifdef HEADWAY_VNNI
constexpr int kByteTileRows = 6;
constexpr bool kPairsSaturate = false;

inline Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
#ifdef HEADWAY_EVEX_VNNI
  // The same instruction in its AVX-512 encoding, so that CPUs with only that can test this path.
  asm("vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  return sum;
}
#else
constexpr int kByteTileRows = 5;

#include "simd/byte_pairs.h"
#endif

}  // namespace
}  // namespace headway
