// What a step is asked to do, and what it returns.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "kv_cache.h"

namespace headway {

enum Kind { kFull, kWindow, kSlot, kKinds };

struct PoolShape {
  std::array<int, kKinds> pages;
  int page_tokens;
};

struct Sampling {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<std::pair<int, float>> logit_bias;
};

struct Draw {
  Sampling sampling;
  double uniform = 0;
  std::vector<int> banned;
  std::vector<int> history;  // Prompt and reply so far; needed only for penalties.
  int prompt_length = 0;
  std::vector<uint8_t> allowed;  // A bit for each token, lowest first. Empty allows them all.
};

// Consecutive tokens of one sequence. Its last rows yield one output each: first those that score
// `targets`, then the one that draws a token.
struct Chunk {
  std::vector<int> tokens;
  int start = 0;
  std::vector<int> pages;
  std::vector<int> targets;
  std::optional<Draw> draw;
  int top_logprobs = -1;  // Negative if no logprobs are wanted.
  std::vector<int> window_pages;
  int window_start = 0;  // The pages that have left the window.
  int slot = -1;
  std::vector<std::pair<int, int>> snapshots;  // A position, and the slot for the state there.
};

struct Output {
  int token = -1;  // Stays negative if the logits are not finite.
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
};

// A step's chunks, checked and laid out as rows.
struct Batch {
  struct Span {
    int first_row;
    int start;
    int tokens;
    const Chunk* chunk;
    // For each KV cache: its tiles, after those that have left the window.
    std::array<std::vector<int>, 2> tiles;
    std::array<int, 2> dropped_tiles;
  };
  struct Wanted {
    int row;
    const Chunk* chunk;
    int target;  // Negative for a draw.
  };

  Batch(const std::vector<Chunk>& chunks, int vocabulary, const PoolShape& pool, int window);

  std::vector<int> tokens;
  std::vector<int> positions;
  std::vector<Span> spans;
  std::vector<Wanted> outputs;
};

}  // namespace headway
