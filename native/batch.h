// What a step is asked to do, and what it returns.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kv_cache.h"

namespace headway {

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
    size_t first_tile;
  };
  struct Wanted {
    int row;
    const Chunk* chunk;
    int target;  // Negative for a draw.
  };

  Batch(const std::vector<Chunk>& chunks, int vocabulary, int pages, int page_tokens);

  std::vector<int> tokens;
  std::vector<int> positions;
  std::vector<int> tiles;
  std::vector<Span> spans;
  std::vector<Wanted> outputs;
};

}  // namespace headway
