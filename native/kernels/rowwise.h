// Kernels that work along one row: normalisation, activations, and the passes over logits.
#pragma once

#include "kernels/vector.h"

namespace headway {
namespace {

HEADWAY_INLINE float sum_of_squares(const float* in, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) squares = fma(load(in + i), load(in + i), squares);
  return sum_of(squares);
}

void rms_norm(const float* in, const float* gain, int width, float epsilon, float* out,
              bool accumulate) {
  const float inverse = 1 / std::sqrt(sum_of_squares(in, width) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const Floats normed = load(in + i) * inverse * load(gain + i);
    store(out + i, accumulate ? load(out + i) + normed : normed);
  }
}

void layer_norm(const float* in, const float* gain, const float* bias, int width, float epsilon,
                float* out) {
  Floats sum{}, squares{};
  for (int i = 0; i < width; i += kLanes) sum += load(in + i);
  const float mean = sum_of(sum) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Floats centred = lane_numbers(EachLane{}) < width - i ? load(in + i) - mean : Floats{};
    squares = fma(centred, centred, squares);
  }
  const float inverse = 1 / std::sqrt(sum_of(squares) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, fma((load(in + i) - mean) * inverse, load(gain + i), load(bias + i)));
  }
}

void add_scaled(const float* in, float factor, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) store(out + i, load(out + i) + load(in + i) * factor);
}

void activate(Activation activation, const float* in, const float* factors, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(in + i);
    const Floats result =
        factors ? gated(activation, x, load(factors + i)) : activated(activation, x);
    if (i + kLanes <= count) {
      store(out + i, result);
    } else {
      std::memcpy(out + i, &result, (count - i) * sizeof(float));
    }
  }
}

// cap * tanh(logit / cap), by way of a sigmoid.
void soft_cap(float* logits, int blocks, float cap) {
  for (int i = 0; i < blocks * kRowAlignment; i += kLanes) {
    store(logits + i, times_sigmoid(splat(2 * cap), load(logits + i) * (2 / cap)) - cap);
  }
}

void block_maxima(const float* logits, int blocks, float* maxima) {
  for (int block = 0; block < blocks; ++block, logits += kRowAlignment) {
    Floats top = splat(-kInfinity);
    for (int i = 0; i < kRowAlignment; i += kLanes) top = max(load(logits + i), top);
    maxima[block] = max_of(top);
  }
}

float sum_exp(const float* logits, int blocks, float top) {
  Floats total{};
  for (int block = 0; block < blocks; ++block, logits += kRowAlignment) {
    Floats sum{};
    for (int i = 0; i < kRowAlignment; i += kLanes) sum += exp2((load(logits + i) - top) * kLog2E);
    total += sum;
  }
  return sum_of(total);
}

float to_weights(float* block, float top, float scale, float floor) {
  Floats sum{};
  for (int i = 0; i < kRowAlignment; i += kLanes) {
    const Floats logits = load(block + i);
    const Floats weights = logits >= floor ? exp2((logits - top) * (scale * kLog2E)) : Floats{};
    store(block + i, weights);
    sum += weights;
  }
  return sum_of(sum);
}

}  // namespace
}  // namespace headway
