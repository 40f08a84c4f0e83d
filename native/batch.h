// What a step is asked to do, and what it returns.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "slots.h"

namespace headway {

struct PoolShape {
  std::vector<int> pages;  // The most that each cache group can have.
  int page_tokens;
  bool shared;  // With other models.
};

constexpr int kAxes = 3;  // Time, height and width.

// What a step needs beyond its tokens, if any of its sequences has images.
struct ImageRows {
  std::vector<int> rows;            // Those that an image fills.
  std::vector<float> values;        // Their embeddings, end to end.
  std::vector<int> coordinates;     // If given, each row's position on each axis.
  std::vector<int> ends;            // If given, the position that each row attends up to...
  std::vector<int> two_way_groups;  // ...in the layers of these cache groups.
};

// Its fields are those of `StepInput` in core/step.py, which describes them.
struct StepInput {
  std::vector<std::vector<int>> table_changes;
  std::vector<int> slots;
  std::vector<int> starts;
  std::vector<int> ends;
  std::vector<int> tokens;
  std::vector<std::vector<int>> snapshots;
  std::vector<int> output_rows;
  std::vector<int> targets;
  std::vector<int> top_logprobs;
  std::vector<std::pair<int, std::vector<uint8_t>>> masks;
  std::vector<int> guesses;
  ImageRows images = {};
};

// Whole inputs to an encoder, end to end.
struct EncoderInput {
  std::vector<int> tokens;
  std::vector<int> segments;  // For each token, which text of a pair it belongs to.
  std::vector<int> lengths;
  std::vector<int> unpooled;  // For each input, how many of its first tokens pooling leaves out.
  // A vision tower's one input has a row for each patch.
  std::vector<uint8_t> pixels = {};
  std::vector<int> coordinates = {};
  int grid[kAxes] = {};
};

// The sizes of an encoder's tables.
struct EncoderLimits {
  int positions = 1 << 30;
  int segments = 1 << 30;
  int coordinates = 1 << 12;
  int patch_bytes = 0;  // Only a vision tower has any.
};

struct Output {
  int token = -1;  // Stays negative if the logits are not finite.
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
};

// A step, checked and laid out as rows.
struct Batch {
  // Where a sequence's keys and values are in one KV cache.
  struct Tiles {
    int dropped;  // Those that have left the window, and come before `tiles`.
    std::vector<int> tiles;
  };
  // Consecutive tokens of one slot.
  struct Span {
    int first_row;
    int start;
    int tokens;
    Slot* slot;
    int guesses = 0;   // Its last tokens, which must leave recurrent state as it was.
    int replayed = 0;  // The guesses of the slot's last chunk that turned out to be right.
    std::vector<Tiles> kv = {};  // For each KV group.
    int state_page = -1;
    std::vector<std::pair<int, int>> snapshots = {};  // A position, and a page for the state there.
    int unpooled = 0;
  };
  struct Wanted {
    int row;
    const Slot* slot;
    int position;                      // Of the token that is scored or drawn.
    int target;                        // Negative for a draw.
    int top_logprobs;                  // Negative if no logprobs are wanted.
    const uint8_t* allowed = nullptr;  // A bit for each token, lowest first. Null allows them all.
  };

  // Makes the step's changes to `slots`.
  Batch(const StepInput& step, Slots& slots, int vocabulary, const PoolShape& pool,
        const std::vector<KvCache>& caches);
  // Each input is a span with no slot.
  Batch(const EncoderInput& input, int vocabulary, EncoderLimits limits);

  // For each of a span's rows, the position that it attends up to. Null for causal attention.
  const int* two_way_ends(const Span& span, int group) const;

  const std::vector<int>& tokens;
  std::span<const int> coordinates;
  const EncoderInput* encoder_input = nullptr;
  std::vector<std::span<const float>> embeddings;  // For each row, if an image fills any.
  std::span<const int> segments;
  std::vector<int> positions;
  std::vector<Span> spans;
  std::vector<Wanted> outputs;

 private:
  void add_spans(const StepInput& step, Slots& slots);
  void add_tiles(int group, const KvCache& cache, int page_tokens);
  void add_states(int group, const StepInput& step);
  void add_outputs(const StepInput& step, int vocabulary);
  void add_images(const ImageRows& images);

  const ImageRows* images_ = nullptr;
};

}  // namespace headway
