// What each instruction set's build of the kernels offers. Kernels trust their arguments.
#pragma once

// Standard headers that the kernels use are included here, before any target is switched on, so
// that their inline functions stay fit for every CPU.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "matrix.h"
#include "recurrent.h"

namespace headway {

// clamped_swiglu changes what it gates as well as the gate, so it is only for gates.
enum class Activation { identity, sigmoid, tanh, silu, gelu, exact_gelu, relu2, clamped_swiglu };

// The last two apply the product's activation: to each output, or to a gated matrix's gates.
enum class Epilogue { store, add, activate, gate };

struct Product {
  const Matrix* matrix;
  const std::byte* prepared = nullptr;  // All `rows` inputs, as `prepare` left them.
  int rows;
  const float* bias = nullptr;  // In the order of the packed outputs, or null.
  Epilogue epilogue = Epilogue::store;
  Activation activation = Activation::identity;
  Rows out;
};

struct AttentionLayer {
  const KvCache* cache;
  int layer;
  float scale;
  Heads queries, keys = {}, values = {};
  Heads out;                     // Each head gets as many dimensions as lie between heads.
  const float* sinks = nullptr;  // For each query head, the score of a token with no value.

  // The steps that may be fused with attention, in order.
  const float *query_gain = nullptr, *key_gain = nullptr;  // Null if heads are not normalised.
  float epsilon = 0;
  int rotary_pairs = 0;  // Zero if heads are not rotated.
  Rows rotary = {};      // A row's cosines, then its sines.
  Heads gates = {};      // If there are any, their sigmoids scale the output.
};

// Consecutive tokens of one sequence, for one KV head.
struct AttentionTask {
  int segments() const { return end_segment - first_segment; }
  // The position that one of its tokens attends up to.
  int end(int token) const { return ends ? ends[token] : first_position + token + 1; }
  // A tile that has left the window is never weighed, so the first that is left stands in for it.
  int tile(int index) const { return tiles[std::max(0, index - dropped_tiles)]; }

  const int* tiles;
  int dropped_tiles;
  int head;
  Range query_heads;  // Some or all of those that share it.
  int first_row;
  int first_position;
  int tokens;
  const int* ends = nullptr;  // Set if an image's tokens see later ones.
  int first_segment = 0;
  int end_segment = 0;
  bool stores = false;        // The task writes its own keys and values first.
  float* partials = nullptr;  // If set, each segment's result goes here, to be combined later.
  int combine = -1;           // Then, the task that does so.
  const AttentionTask* following = nullptr;  // Likely this thread's next, so worth fetching.
};

// One KV head of one whole input, for attention that keeps no cache.
struct InputHead {
  static constexpr int kMostQueryRows = 8;

  int padded_tokens(int panel) const { return round_up(tokens, panel); }
  int padded_dim() const { return round_up(dim, 16); }
  size_t floats(int panel) const { return size_t{1} * padded_tokens(panel) * (dim + padded_dim()); }
  size_t scratch_floats(int panel) const {
    return size_t{kMostQueryRows} * (padded_tokens(panel) + padded_dim());
  }

  int tokens;
  int dim;
  float* packed = nullptr;  // Keys in panels of tokens, and then a padded row for each value.
};

// Floats in one query head's result over one segment: weighted values, top score, total weight.
constexpr int partial_floats(int padded_dim) { return padded_dim + 16; }

struct Kernels {
  int panel;
  int strips;         // That `multiply_strips` can cut a panel into.
  bool signed_bytes;  // Whether 8-bit weights are stored as signed numbers.

  // `column` counts packed outputs. `row` has `depth` floats and is overwritten by `pack`.
  void (*widen)(const void* source, Format format, int count, float* out);
  void (*pack)(const Matrix& matrix, int column, float* row);
  void (*unpack)(const Matrix& matrix, int column, float* row);

  size_t (*prepared_bytes)(const Matrix& matrix, int rows);
  void (*prepare)(const Matrix& matrix, const float* in, int row, int rows, std::byte* prepared);
  // `totals` has room for `panel` floats a row.
  void (*multiply)(const Product& product, int panel, int first_row, int end_row, float* totals);
  // The same results for some of a panel's strips, though not all. The matrix must not be gated.
  void (*multiply_strips)(const Product& product, int panel, Range strips, float* totals);

  void (*rms_norm)(const float* in, const float* gain, int width, float epsilon, float* out,
                   bool accumulate);
  void (*layer_norm)(const float* in, const float* gain, const float* bias, int width,
                     float epsilon, float* out);
  // out += factor * in, for whole vectors.
  void (*add_scaled)(const float* in, float factor, int width, float* out);
  // out = activation(in), as the gate of `factors` unless that is null. Writes `count` floats.
  void (*activate)(Activation activation, const float* in, const float* factors, int count,
                   float* out);

  size_t (*attention_scratch_bytes)(const KvCache& cache, int queries);
  void (*store_kv)(const AttentionLayer& layer, const AttentionTask& task, std::byte* scratch);
  void (*attend)(const AttentionLayer& layer, const AttentionTask& task, std::byte* scratch);
  void (*combine)(const AttentionLayer& layer, const AttentionTask& task, std::byte* scratch);

  // All these rows count from the input's first token.
  void (*pack_input)(const InputHead& head, Rows keys, Rows values);
  void (*attend_input)(const InputHead& head, Rows queries, Range rows, float scale, bool causal,
                       Rows out, float* scratch);

  void (*convolve)(const ConvolutionLayer& layer, const RecurrentTask& task, int first_channel,
                   int end_channel);
  // `scratch` has room for `token_floats` a token, and then for `strip_floats`. `values` are some
  // of the head's padded values, in multiples of 32. A layer with a gain or gates needs them all.
  void (*delta_rule)(const DeltaLayer& layer, const RecurrentTask& task, int head, Range values,
                     float* scratch);
  void (*selective_scan)(const ScanLayer& layer, const RecurrentTask& task, int head, Range values,
                         float* scratch);

  // Logits come in blocks of kRowAlignment.
  void (*soft_cap)(float* logits, int blocks, float cap);
  void (*block_maxima)(const float* logits, int blocks, float* maxima);
  float (*sum_exp)(const float* logits, int blocks, float top);
  // Turns a block into exp((logit - top) * scale), or zero below `floor`, and returns its sum.
  float (*to_weights)(float* block, float top, float scale, float floor);

  // Each returns how much it did: bytes, and operations.
  double (*read_memory)(const std::byte* memory, size_t bytes, int streams);
  double (*spin)(Format format, const std::byte* operands, int rounds);
};

// The instruction sets that this CPU can run, fastest first.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace headway
