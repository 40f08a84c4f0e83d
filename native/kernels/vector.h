// Vector arithmetic that is the same on every instruction set.
#pragma once

#define HEADWAY_INLINE inline __attribute__((always_inline))
#define HEADWAY_UNROLL _Pragma("GCC unroll 16")

namespace headway {
namespace {

using Unsigned = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504f;

// Adding this rounds a small float to an integer, which lands in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr int32_t kRounderBits = 0x4b400000;

template <class T = Floats>
HEADWAY_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
HEADWAY_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

HEADWAY_INLINE Floats splat(float value) { return value - Floats{}; }
HEADWAY_INLINE Ints splat(int32_t value) { return value - Ints{}; }

// Both give `b` if either is NaN.
HEADWAY_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
HEADWAY_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

HEADWAY_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
HEADWAY_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
HEADWAY_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

template <int Distance, int... Lane>
HEADWAY_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance = kLanes / 2>
HEADWAY_INLINE float sum_of(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return sum_of<Distance / 2>(x + swap_lanes<Distance>(x, EachLane{}));
  }
}

template <int Distance = kLanes / 2>
HEADWAY_INLINE float max_of(Floats x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return max_of<Distance / 2>(max(x, swap_lanes<Distance>(x, EachLane{})));
  }
}

// 2^x to a relative error of 3e-7, for x up to 127. Results that would slow later arithmetic by
// turning denormal are zero.
HEADWAY_INLINE Floats exp2(Floats x) {
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = splat(1.32764720e-3f);
  power = fma(power, fraction, splat(9.67554133e-3f));
  power = fma(power, fraction, splat(5.55071327e-2f));
  power = fma(power, fraction, splat(2.40221197e-1f));
  power = fma(power, fraction, splat(6.93146967e-1f));
  power = fma(power, fraction, splat(1.0f));
  return x < -90.0f ? Floats{} : power * Floats((Ints(rounded) + 127) << 23);
}

// The same to 1e-4, which is ample for a result that is then rounded to bf16.
HEADWAY_INLINE Floats rough_exp2(Floats x) {
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = fma(splat(5.50089e-2f), fraction, splat(2.422110e-1f));
  power = fma(fma(power, fraction, splat(6.932829e-1f)), fraction, splat(1.0f));
  return x < -90.0f ? Floats{} : power * Floats((Ints(rounded) + 127) << 23);
}

HEADWAY_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  return x / (1.0f + exp2(min(splat(80.0f), gate * -kLog2E)));
}

HEADWAY_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The approximation by tanh, rewritten as a sigmoid.
HEADWAY_INLINE Floats gelu(Floats x) {
  return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// GELU by erf, to within 3e-5. The polynomial is fitted to the logit of the normal distribution.
HEADWAY_INLINE Floats exact_gelu(Floats x) {
  const Floats square = min(x * x, splat(30.0f));
  const Floats slope = fma(square, splat(-7.03197061e-4f), splat(7.40120463e-2f));
  return times_sigmoid(x, x * fma(square, slope, splat(1.59501513f)));
}

HEADWAY_INLINE Floats activated(Activation activation, Floats x) {
  switch (activation) {
    case Activation::sigmoid:
      return times_sigmoid(splat(1.0f), x);
    case Activation::tanh:
      return times_sigmoid(splat(2.0f), x * 2.0f) - 1.0f;
    case Activation::silu:
      return silu(x);
    case Activation::gelu:
      return gelu(x);
    case Activation::exact_gelu:
      return exact_gelu(x);
    case Activation::relu2:
      return max(Floats{}, x) * x;
    default:
      return x;
  }
}

HEADWAY_INLINE Floats gated(Activation activation, Floats gate, Floats value) {
  if (activation != Activation::clamped_swiglu) return activated(activation, gate) * value;
  const Floats limit = splat(7.0f);
  gate = min(limit, gate);
  return times_sigmoid(gate, gate * 1.702f) * (max(-limit, min(limit, value)) + 1.0f);
}

HEADWAY_INLINE Floats load_bf16(const void* source) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Narrow>(source), Ints) << 16);
}

HEADWAY_INLINE float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

HEADWAY_INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline void copy_padded(const float* in, int count, int padded, float* out) {
  std::fill(std::copy_n(in, count, out), out + padded, 0.0f);
}

HEADWAY_INLINE float largest_magnitude(const float* values, int count) {
  Floats largest{};
  for (int i = 0; i < count; i += kLanes) largest = max(abs(load(values + i)), largest);
  return max_of(largest);
}

// For a small whole number. Unlike a cast, this is defined for NaN too.
HEADWAY_INLINE uint32_t to_integer(float value) {
  return std::bit_cast<uint32_t>(value + kRounder) - kRounderBits;
}

// Writes round(value / scale) + offset as bytes, and returns each lane's sum of the rounded values.
HEADWAY_INLINE Floats quantise_lanes(const float* values, int count, float scale, int offset,
                                     void* out) {
  const Floats inverse = splat(scale > 1e-30f ? 1 / scale : 0);
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats rounded = fma(load(values + i), inverse, splat(kRounder + offset));
    store_low_bytes(static_cast<int8_t*>(out) + i, Ints(rounded));
    sum += rounded - (kRounder + offset);
  }
  return sum;
}

// The same, returning the whole sum.
HEADWAY_INLINE int32_t quantise(const float* values, int count, float scale, int offset,
                                void* out) {
  return static_cast<int32_t>(
      to_integer(sum_of(quantise_lanes(values, count, scale, offset, out))));
}

template <int Distance = kLanes / 2>
HEADWAY_INLINE Floats butterfly_lanes(Floats x) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    const Floats signs = (lane_numbers(EachLane{}) & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterfly_lanes<Distance / 2>(fma(x, signs, swap_lanes<Distance>(x, EachLane{})));
  }
}

// The Hadamard transform of each run of kRotation values. Doing it twice multiplies by kRotation.
HEADWAY_INLINE void rotate(const float* in, int count, float* out) {
  constexpr int kVectors = kRotation / kLanes;
  for (int at = 0; at < count; at += kRotation) {
    Floats x[kVectors];
    HEADWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = butterfly_lanes(load(in + at + v * kLanes));
    HEADWAY_UNROLL
    for (int distance = 1; distance < kVectors; distance *= 2) {
      HEADWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v & distance) continue;
        const Floats low = x[v], high = x[v + distance];
        x[v] = low + high;
        x[v + distance] = low - high;
      }
    }
    HEADWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + at + v * kLanes, x[v]);
  }
}

}  // namespace
}  // namespace headway
