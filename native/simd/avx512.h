// The vector layer on AVX-512: with VNNI if HEADWAY_VNNI is defined, and with BF16 if
// HEADWAY_PAIR_DOT is. simd/portable.h says what each name means.
#pragma once

namespace headway {
namespace {

constexpr int kLanes = 16;
constexpr int kTileVectors = 4;
constexpr int kFloatTileRows = 6;
constexpr int kByteTileRows = 6;
constexpr int kWeightOffset = 128;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// In assembly because GCC otherwise moves a tile's sums between registers until they spill.
inline Floats dot_floats(Floats sum, Floats weights, Floats inputs) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

inline Floats load_halves(const void* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}

inline void store_low_bytes(void* target, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(target), _mm512_cvtepi32_epi8(__m512i(values)));
}

inline Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#ifdef HEADWAY_VNNI
constexpr bool kPairsSaturate = false;

// In assembly because GCC copies the accumulator around each use of the intrinsic.
inline Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
#else
#include "simd/byte_pairs.h"
#endif

#ifdef HEADWAY_PAIR_DOT
inline Floats dot_pairs(Floats sum, Ints weights, Ints inputs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

inline void store_bf16(void* target, Floats values) {
  __m256i narrow;
  asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(values));
  _mm256_storeu_si256(static_cast<__m256i*>(target), narrow);
}
#endif

}  // namespace
}  // namespace headway
