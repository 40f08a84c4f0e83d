#include "batch.h"

#include <algorithm>

namespace headway {
namespace {

constexpr size_t kMaxRows = 1 << 20;
constexpr int kMaxPosition = 1 << 30;

int page_at(const std::vector<int>& table, int index) {
  require(index < std::ssize(table) && table[index] >= 0, "a chunk has too few pages");
  return table[index];
}

}  // namespace

Batch::Batch(const StepInput& step, Slots& slots, int vocabulary, const PoolShape& pool,
             const std::vector<KvCache>& caches)
    : tokens(step.tokens) {
  require(tokens.size() <= kMaxRows, "the step has too many tokens");
  require(all_below(tokens, vocabulary), "a token is outside the vocabulary");
  const size_t groups = pool.pages.size();
  require(step.table_changes.size() == groups && step.snapshots.size() == groups,
          "the step and the model have different cache groups");
  add_spans(step, slots);
  for (int group = 0; group < std::ssize(pool.pages); ++group) {
    slots.change_tables(group, step.table_changes[group]);
    if (group < std::ssize(caches)) {
      add_tiles(group, caches[group], pool.page_tokens);
    } else {
      add_states(group, step);
    }
  }
  add_outputs(step, vocabulary);
  add_images(step.images);
}

Batch::Batch(const EncoderInput& input, int vocabulary, EncoderLimits limits)
    : tokens(input.tokens),
      coordinates(input.coordinates),
      encoder_input(&input),
      segments(input.segments) {
  require(input.pixels.size() == tokens.size() * limits.patch_bytes,
          "the pixels do not fit the model");
  require(!tokens.empty() && tokens.size() <= kMaxRows, "the inputs' size is out of range");
  require(all_below(tokens, vocabulary), "a token is outside the vocabulary");
  require(segments.size() == tokens.size() && all_below(input.segments, limits.segments),
          "each token needs a segment that the model has");
  require(input.unpooled.size() == input.lengths.size(), "each input needs a count of its prompt");
  for (size_t i = 0; i < input.lengths.size(); ++i) {
    const int length = input.lengths[i], first_row = static_cast<int>(positions.size());
    require(length > 0 && length <= limits.positions, "an input's length is out of range");
    require(length <= std::ssize(tokens) - first_row, "the inputs have too few tokens");
    require(input.unpooled[i] >= 0 && input.unpooled[i] < length, "an input has nothing to pool");
    spans.push_back({first_row, 0, length, nullptr});
    spans.back().unpooled = input.unpooled[i];
    for (int position = 0; position < length; ++position) positions.push_back(position);
  }
  require(positions.size() == tokens.size(), "there are tokens outside the inputs");
}

void Batch::add_spans(const StepInput& step, Slots& slots) {
  const size_t count = step.slots.size();
  require(step.starts.size() == count && step.ends.size() == count,
          "each chunk needs a slot, a start and an end");
  require(step.guesses.empty() || step.guesses.size() == count, "guesses go by the chunk");
  for (size_t i = 0; i < count; ++i) {
    const int start = step.starts[i];
    const int end = step.ends[i];
    const int first_row = static_cast<int>(positions.size());
    require(start >= 0 && start < end && end < kMaxPosition, "a chunk's position is out of range");
    require(end - start <= std::ssize(tokens) - first_row, "the step has too few tokens");
    Slot& slot = slots.at(step.slots[i]);
    if (slot.sampling.has_penalties()) {
      require(start <= std::ssize(slot.history), "a chunk starts past its slot's tokens");
      if (end > std::ssize(slot.history)) slot.history.resize(end);
      std::copy_n(tokens.begin() + first_row, end - start, slot.history.begin() + start);
    }
    const int guesses = step.guesses.empty() ? 0 : step.guesses[i];
    require(guesses >= 0 && guesses <= end - start, "a chunk has more guesses than tokens");
    const int replayed = std::clamp(start - slot.first_guess, 0, slot.guesses);
    spans.push_back({first_row, start, end - start, &slot, guesses, replayed});
    for (int position = start; position < end; ++position) positions.push_back(position);
  }
  require(positions.size() == tokens.size(), "the step has tokens outside its chunks");
}

void Batch::add_tiles(int group, const KvCache& cache, int page_tokens) {
  const int page_tiles = page_tokens / kTileTokens;
  for (Span& span : spans) {
    const int first_page = cache.first_visible(span.start) / page_tokens;
    const int dropped = first_page * page_tiles;
    std::vector<int> tiles(ceil_div(span.start + span.tokens, kTileTokens) - dropped);
    for (int i = 0; i < std::ssize(tiles); ++i) {
      const int page = page_at(span.slot->tables[group], first_page + i / page_tiles);
      tiles[i] = page * page_tiles + i % page_tiles;
    }
    span.kv.push_back({dropped, std::move(tiles)});
  }
}

void Batch::add_states(int group, const StepInput& step) {
  for (Span& span : spans) span.state_page = page_at(span.slot->tables[group], 0);
  const std::vector<int>& snapshots = step.snapshots[group];
  require(snapshots.size() % 3 == 0, "snapshots come in threes");
  for (size_t at = 0; at < snapshots.size(); at += 3) {
    const auto chunk = std::find(step.slots.begin(), step.slots.end(), snapshots[at]);
    require(chunk != step.slots.end(), "a snapshot's slot has no chunk");
    spans[chunk - step.slots.begin()].snapshots.emplace_back(snapshots[at + 1], snapshots[at + 2]);
  }
}

void Batch::add_outputs(const StepInput& step, int vocabulary) {
  const size_t count = step.output_rows.size();
  require(step.targets.size() == count && step.top_logprobs.size() == count,
          "each output needs a row, a target and a number of logprobs");
  auto span = spans.begin();
  int previous = -1;
  for (size_t i = 0; i < count; ++i) {
    const int row = step.output_rows[i];
    require(row > previous && row < std::ssize(tokens), "an output's row is out of order or range");
    require(step.targets[i] < vocabulary, "a target is outside the vocabulary");
    while (row >= span->first_row + span->tokens) ++span;
    outputs.push_back({row, span->slot, positions[row] + 1, step.targets[i], step.top_logprobs[i]});
    previous = row;
  }
  for (const auto& [output, bits] : step.masks) {
    require(output >= 0 && output < std::ssize(outputs), "a mask has no output");
    require(8 * std::ssize(bits) >= vocabulary, "the mask is shorter than the vocabulary");
    outputs[output].allowed = bits.data();
  }
}

void Batch::add_images(const ImageRows& images) {
  images_ = &images;
  coordinates = images.coordinates;
  require(coordinates.empty() || coordinates.size() == kAxes * tokens.size(),
          "each row needs a position on each axis");
  require(all_below(images.rows, static_cast<int>(tokens.size())),
          "an image's row is out of range");
  if (!images.rows.empty()) embeddings.resize(tokens.size());
  for (size_t i = 0; i < images.rows.size(); ++i) {
    const size_t width = images.values.size() / images.rows.size();
    embeddings[images.rows[i]] = std::span(images.values).subspan(i * width, width);
  }
  if (images.ends.empty()) return;
  require(images.ends.size() == tokens.size(), "each row needs an end");
  for (const Span& span : spans) {
    const int* ends = &images.ends[span.first_row];
    for (int i = 0; i < span.tokens; ++i) {
      const bool is_within = ends[i] > span.start + i && ends[i] <= span.start + span.tokens;
      require(is_within && (i == 0 || ends[i] >= ends[i - 1]), "a row attends outside its chunk");
    }
  }
}

const int* Batch::two_way_ends(const Span& span, int group) const {
  const std::vector<int>& groups = images_->two_way_groups;
  const bool is_two_way = !images_->ends.empty() && std::count(groups.begin(), groups.end(), group);
  return is_two_way ? &images_->ends[span.first_row] : nullptr;
}

}  // namespace headway
