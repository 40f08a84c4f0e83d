// Layers that keep a fixed state: a causal convolution, the gated delta rule and Mamba2's scan.
//
// Tokens go through one recurrence, one at a time, so a prompt gives what its tokens would alone.
#pragma once

#include "kernels/rowwise.h"

namespace headway {
namespace {

void convolve(const ConvolutionLayer& layer, const RecurrentTask& task, int first, int end) {
  const int past = layer.taps - 1;
  float* history = task.state + layer.state_offset;
  // Before the task's first token come the inputs that its state remembers.
  const auto input = [&](int token) -> const float* {
    return token < 0 ? history + (past + token) * layer.channels : layer.in[task.first_row + token];
  };
  const auto remember = [&](float* target, int tokens) {
    for (int i = 0; i < past; ++i) {
      const float* source = input(tokens - past + i);
      std::copy(source + first, source + end, target + i * layer.channels + first);
    }
  };
  for (int i = 0; task.fresh && i < past; ++i) {
    std::fill_n(history + i * layer.channels + first, end - first, 0.0f);
  }
  for (int token = 0; token < task.tokens; ++token) {
    for (int at = first; at < end; at += kLanes) {
      Floats sum = layer.bias ? load(layer.bias + at) : Floats{};
      for (int tap = 0; tap <= past; ++tap) {
        sum = fma(load(layer.weights + tap * layer.channels + at),
                  load(input(token - past + tap) + at), sum);
      }
      store(layer.out[task.first_row + token] + at, layer.silu ? silu(sum) : sum);
    }
  }
  for (const Save& save : task.saves) remember(save.state + layer.state_offset, save.tokens);
  if (task.guesses < task.tokens) remember(history, task.tokens - task.guesses);
}

// A head's state is held in strips of this many values by all its keys. One fits the L1 cache.
constexpr int kStrip = 2 * kLanes;

// One token's share of a head, ready for the recurrence.
struct HeadToken {
  HeadToken(const StateShape& shape, float* scratch, int token)
      : query(scratch + token * shape.token_floats()),
        key(query + shape.padded_keys()),
        value(key + shape.padded_keys()),
        rates(value + shape.padded_values()) {}

  float *query, *key;
  float* value;  // The recurrence leaves its output here.
  float* rates;  // Decay, then the strength of the write.
};

inline void copy_with_length(const float* in, int count, int padded, float length, float* out) {
  copy_padded(in, count, padded, out);
  const float scale = length / std::sqrt(sum_of_squares(out, padded) + 1e-6f);
  for (int i = 0; i < padded; i += kLanes) store(out + i, load(out + i) * scale);
}

// Softplus of the row's time step.
inline float elapsed(const DecayingLayer& layer, int row, int head) {
  const float x = *layer.time_steps(row, head) + layer.step_bias[head];
  return x > 20 ? x : std::log1p(std::exp(x));
}

inline float decay_over(const DecayingLayer& layer, int head, float time) {
  const float decay = std::exp(-layer.decay_rate[head] * time);
  return decay < 1e-12f ? 0 : decay;  // Denormals would slow the recurrence.
}

inline void read_token(const DeltaLayer& layer, int row, int head, const HeadToken& token) {
  const StateShape& shape = layer.shape;
  const int dim = shape.key_dim, key_head = shape.key_head(head);
  const float query_length = 1 / std::sqrt(static_cast<float>(dim));
  copy_with_length(layer.queries(row, key_head), dim, shape.padded_keys(), query_length,
                   token.query);
  copy_with_length(layer.keys(row, key_head), dim, shape.padded_keys(), 1, token.key);
  copy_padded(layer.values(row, head), shape.value_dim, shape.padded_values(), token.value);
  token.rates[0] = decay_over(layer, head, elapsed(layer, row, head));
  token.rates[1] = 1 / (1 + std::exp(-*layer.betas(row, head)));
}

inline void read_token(const ScanLayer& layer, int row, int head, const HeadToken& token) {
  const StateShape& shape = layer.shape;
  const int key_head = shape.key_head(head);
  copy_padded(layer.queries(row, key_head), shape.key_dim, shape.padded_keys(), token.query);
  copy_padded(layer.keys(row, key_head), shape.key_dim, shape.padded_keys(), token.key);
  copy_padded(layer.values(row, head), shape.value_dim, shape.padded_values(), token.value);
  token.rates[1] = elapsed(layer, row, head);
  token.rates[0] = decay_over(layer, head, token.rates[1]);
}

// The delta rule writes only what the state does not already recall for the key.
template <bool Recalls>
HEADWAY_INLINE void step_strip(float* strip, int keys, int column, const HeadToken& token) {
  // Alternate keys go to separate sums, which hides the latency of each addition.
  Floats recalled[2][2] = {}, read[2][2] = {}, change[2];
  for (int i = 0; Recalls && i < keys; i += 2) {
    HEADWAY_UNROLL
    for (int part = 0; part < 4; ++part) {
      Floats& sum = recalled[part / 2][part % 2];
      sum = fma(load(strip + i * kStrip + part * kLanes), splat(token.key[i + part / 2]), sum);
    }
  }
  const float decay = token.rates[0];
  for (int v = 0; v < 2; ++v) {
    const Floats value = load(token.value + column + v * kLanes);
    change[v] = (value - decay * (recalled[0][v] + recalled[1][v])) * token.rates[1];
  }
  for (int i = 0; i < keys; i += 2) {
    HEADWAY_UNROLL
    for (int part = 0; part < 4; ++part) {
      float* cell = strip + i * kStrip + part * kLanes;
      __builtin_prefetch(cell + keys * kStrip, 1, 2);
      const Floats state =
          fma(change[part % 2], splat(token.key[i + part / 2]), load(cell) * decay);
      store(cell, state);
      Floats& sum = read[part / 2][part % 2];
      sum = fma(state, splat(token.query[i + part / 2]), sum);
    }
  }
  for (int v = 0; v < 2; ++v) store(token.value + column + v * kLanes, read[0][v] + read[1][v]);
}

// Takes one head's state through the task's tokens, and leaves their outputs in `scratch`.
template <class Layer>
void recur(const Layer& layer, const RecurrentTask& task, int head, Range columns, float* scratch) {
  const StateShape& shape = layer.shape;
  const int keys = shape.padded_keys(), values = shape.padded_values();
  for (int token = 0; token < task.tokens; ++token) {
    read_token(layer, task.first_row + token, head, {shape, scratch, token});
  }
  for (int column = columns.first; column < columns.end; column += kStrip) {
    const size_t offset = layer.state_offset + (size_t{1} * head * values + column) * keys;
    float* strip = task.state + offset;
    if (task.fresh) std::fill_n(strip, keys * kStrip, 0.0f);
    for (int token = 0; token < task.tokens; ++token) {
      if (token == task.tokens - task.guesses) {
        float* copy = scratch + task.tokens * shape.token_floats();
        std::copy_n(strip, keys * kStrip, copy);
        strip = copy;
      }
      step_strip<std::is_same_v<Layer, DeltaLayer>>(strip, keys, column, {shape, scratch, token});
      for (const Save& save : task.saves) {
        if (save.tokens == token + 1) std::copy_n(strip, keys * kStrip, save.state + offset);
      }
    }
  }
}

void selective_scan(const ScanLayer& layer, const RecurrentTask& task, int head, Range columns,
                    float* scratch) {
  recur(layer, task, head, columns, scratch);
  const int dim = layer.shape.value_dim;
  const float skip = layer.skip[head];
  for (int index = 0; index < task.tokens; ++index) {
    const int row = task.first_row + index;
    const float *read = HeadToken(layer.shape, scratch, index).value, *in = layer.values(row, head);
    float* out = layer.out[row] + head * dim;
    for (int i = columns.first; i < std::min(columns.end, dim); ++i)
      out[i] = read[i] + skip * in[i];
  }
}

void delta_rule(const DeltaLayer& layer, const RecurrentTask& task, int head, Range columns,
                float* scratch) {
  recur(layer, task, head, columns, scratch);
  const StateShape& shape = layer.shape;
  for (int index = 0; index < task.tokens; ++index) {
    const int row = task.first_row + index, first = head * shape.value_dim;
    float* value = HeadToken(shape, scratch, index).value;
    if (layer.gain) rms_norm(value, layer.gain, shape.value_dim, layer.epsilon, value, false);
    if (layer.gates)
      activate(Activation::silu, layer.gates(row, head), value, shape.value_dim, value);
    std::copy(value + columns.first, value + std::min(columns.end, shape.value_dim),
              layer.out[row] + first + columns.first);
  }
}

}  // namespace
}  // namespace headway
