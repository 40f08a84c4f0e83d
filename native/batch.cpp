#include "batch.h"

#include <algorithm>

namespace headway {
namespace {

constexpr size_t kMaxRows = 1 << 20;
constexpr int kMaxPosition = 1 << 30;

bool all_below(const std::vector<int>& indices, int limit) {
  return std::all_of(indices.begin(), indices.end(), [=](int i) { return i >= 0 && i < limit; });
}

void check_draw(const Draw& draw, int vocabulary) {
  require(all_below(draw.banned, vocabulary) && all_below(draw.history, vocabulary),
          "a sampling token is outside the vocabulary");
  for (const auto& [token, bias] : draw.sampling.logit_bias) {
    require(token >= 0 && token < vocabulary, "a biased token is outside the vocabulary");
  }
  require(draw.allowed.empty() || 8 * std::ssize(draw.allowed) >= vocabulary,
          "the mask is shorter than the vocabulary");
  require(draw.uniform >= 0 && draw.uniform < 1, "the random number is outside [0, 1)");
}

}  // namespace

Batch::Batch(const std::vector<Chunk>& chunks, int vocabulary, const PoolShape& pool, int window) {
  const int page_tiles = pool.page_tokens / kTileTokens;
  for (const Chunk& chunk : chunks) {
    require(!chunk.tokens.empty(), "a chunk is empty");
    require(tokens.size() + chunk.tokens.size() <= kMaxRows, "the step has too many tokens");
    require(chunk.start >= 0 && chunk.start < kMaxPosition, "a chunk's position is out of range");
    require(all_below(chunk.tokens, vocabulary) && all_below(chunk.targets, vocabulary),
            "a token is outside the vocabulary");
    const int count = static_cast<int>(chunk.tokens.size()), end = chunk.start + count;
    const size_t wanted = chunk.targets.size() + chunk.draw.has_value();
    require(wanted <= chunk.tokens.size(), "a chunk has more outputs than tokens");
    if (chunk.draw) check_draw(*chunk.draw, vocabulary);

    spans.push_back({static_cast<int>(tokens.size()), chunk.start, count, &chunk, {}, {}});
    tokens.insert(tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
    for (int position = chunk.start; position < end; ++position) positions.push_back(position);
    for (Kind kind : {kFull, kWindow}) {
      if (pool.pages[kind] == 0) continue;
      const std::vector<int>& pages = kind == kFull ? chunk.pages : chunk.window_pages;
      const int64_t dropped = kind == kFull ? 0 : chunk.window_start;
      require(all_below(pages, pool.pages[kind]), "a page is outside the pool");
      require(dropped >= 0 && dropped * pool.page_tokens <= std::max(0, chunk.start - window + 1) &&
                  (dropped + std::ssize(pages)) * pool.page_tokens >= end,
              "a chunk has too few pages");
      const int first = spans.back().dropped_tiles[kind] = static_cast<int>(dropped) * page_tiles;
      std::vector<int>& tiles = spans.back().tiles[kind];
      tiles.resize(ceil_div(end, kTileTokens) - first);
      for (int i = 0; i < std::ssize(tiles); ++i) {
        tiles[i] = pages[i / page_tiles] * page_tiles + i % page_tiles;
      }
    }
    int row = static_cast<int>(tokens.size() - wanted);
    for (int target : chunk.targets) outputs.push_back({row++, &chunk, target});
    if (chunk.draw) outputs.push_back({row, &chunk, -1});
  }
}

}  // namespace headway
