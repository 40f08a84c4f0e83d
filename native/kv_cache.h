#pragma once

#include "base.h"

namespace headway {

constexpr int kTileTokens = 16;

// Attention is reduced in segments fixed by absolute position, however the tokens were chunked.
constexpr int kSegmentTokens = 256;

// Where keys and values live. A page is a whole number of tiles.
//
// A tile holds one head's keys for 16 tokens, transposed so that a vector lane is a token; then
// their values, where a lane is a dimension; then, in int8, a float scale for each key and each
// value. Tiles are grouped in slabs, within which one head's tiles are contiguous: reads stream,
// and memory is touched a slab at a time.
struct KvCache {
  static constexpr size_t kSlabTiles = 32;

  int padded_dim() const { return round_up(head_dim, 16); }
  size_t key_bytes() const { return size_t{kTileTokens} * padded_dim() * (int8 ? 1 : 2); }
  size_t tile_bytes() const { return 2 * (key_bytes() + (int8 ? kTileTokens * sizeof(float) : 0)); }
  size_t bytes() const {
    return round_up<size_t>(tiles, kSlabTiles) * layers * heads * tile_bytes();
  }

  std::byte* tile(int layer, int head, size_t index) const {
    const size_t stream = (index / kSlabTiles * layers + layer) * heads + head;
    return data + (stream * kSlabTiles + index % kSlabTiles) * tile_bytes();
  }

  int layers = 0;
  int heads = 0;
  int head_dim = 0;
  bool int8 = false;
  int tiles = 0;
  std::byte* data = nullptr;
};

}  // namespace headway
