// One call of the attention kernel: its arrays, and which keys each tile of queries may see.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace sft {

// A tile of queries meets its visible keys a chunk at a time. Both fit in the first cache, with their scores.
constexpr int kTileQueries = 32, kChunkKeys = 64;

// As TokenPositions in mask.py. Segment 0 is padding.
struct Token {
  int32_t order, position, segment, subtree_end;
};

// The least and the greatest values of some tokens, without the padding.
struct Bounds {
  Token low = {INT_MAX, INT_MAX, INT_MAX, INT_MAX}, high = {-1, -1, -1, -1};
  int64_t real = 0;

  Bounds(const Token* tokens, int64_t count) {
    for (const Token* x = tokens; x < tokens + count; ++x) {
      if (x->segment == 0) continue;
      ++real;
      for (auto field : {&Token::order, &Token::position, &Token::segment, &Token::subtree_end}) {
        low.*field = std::min(low.*field, x->*field);
        high.*field = std::max(high.*field, x->*field);
      }
    }
  }

  // False only if none of these queries attends to a key within the given bounds: the rule of block_mask in mask.py.
  bool MaySee(const Token& key_low, const Token& key_high, int32_t window) const {
    return key_low.order <= high.order && low.order < key_high.subtree_end && key_low.segment <= high.segment &&
           key_high.segment >= low.segment &&
           (int64_t{low.position} - key_high.position < window || low.order <= key_high.order);
  }

  // True only if these are a whole tile of queries, and each attends to the key.
  bool AllSee(const Token& key, int32_t window) const {
    return real == kTileQueries && key.order <= low.order && high.order < key.subtree_end &&
           key.segment == low.segment && key.segment == high.segment && int64_t{high.position} - key.position < window;
  }

  // The same for each key of a whole chunk, as in a shared prefix.
  bool AllSeeAll(const Bounds& keys, int32_t window) const {
    const Token hardest = {keys.high.order, keys.low.position, keys.low.segment, keys.low.subtree_end};
    return keys.real == kChunkKeys && keys.low.segment == keys.high.segment && AllSee(hardest, window);
  }
};

// Keys and values are [batch, heads, length, size], and other arrays of heads [batch, length, heads, size]. Both sizes
// are multiples of kTileQueries.
struct Problem {
  int64_t batch, q_length, kv_length, heads, kv_heads, key_size, value_size;
  float scale, soft_cap;
  int32_t window;
  // Whether products may round their factors.
  bool in_bfloat16;
  const float *q, *k, *v;
  const Token *queries, *keys;
  // The forward pass writes these, and the backward pass reads them. logsumexp is [batch, length, heads].
  float *y, *logsumexp;
  // For the backward pass. d_k and d_v are partial sums: [batch, kv_heads, parts, length, size].
  const float* d_y;
  float *d_q, *d_k, *d_v;
  int64_t parts;
  // For each kChunkKeys keys of each row.
  std::vector<Bounds> key_blocks;

  // The queries of a KV head: for each token in turn, those of the heads in its group. A tile of them spans few tokens,
  // so it meets few keys that only some of its queries see.
  int64_t group() const { return heads / kv_heads; }
  int64_t tiles() const { return (q_length * group() + kTileQueries - 1) / kTileQueries; }
  int64_t blocks() const { return (kv_length + kChunkKeys - 1) / kChunkKeys; }

  // Each part has tiles from all over the row, and fewer than the part before it, so that threads finish together.
  int64_t PartOf(int64_t tile) const {
    const double spread = std::fmod(tile * 0.6180339887, 1);  // Multiples of the golden ratio cover [0, 1) evenly.
    return parts - 1 - static_cast<int64_t>(parts * std::sqrt(spread));
  }

  void FindKeyBlocks() {
    for (int64_t row = 0; row < batch; ++row) {
      for (int64_t start = 0; start < kv_length; start += kChunkKeys) {
        key_blocks.emplace_back(keys + row * kv_length + start, std::min<int64_t>(kChunkKeys, kv_length - start));
      }
    }
  }

  // The indices of the row's keys that some query within `tile` may attend to. Those that need no mask come first,
  // and their number is returned.
  int64_t FindVisibleKeys(int64_t row, const Bounds& tile, std::vector<int32_t>& visible) const {
    int64_t unmasked = 0;
    visible.clear();
    for (int64_t block = 0; block < blocks(); ++block) {
      const Bounds& bounds = key_blocks[row * blocks() + block];
      if (!tile.MaySee(bounds.low, bounds.high, window)) continue;
      const int64_t first = block * kChunkKeys, end = std::min(kv_length, first + kChunkKeys);
      if (unmasked == static_cast<int64_t>(visible.size()) && tile.AllSeeAll(bounds, window)) {
        visible.resize(unmasked += kChunkKeys);
        std::iota(visible.end() - kChunkKeys, visible.end(), first);
        continue;
      }
      for (int64_t index = first; index < end; ++index) {
        const Token& key = keys[row * kv_length + index];
        if (key.segment == 0 || !tile.MaySee(key, key, window)) continue;
        visible.push_back(index);
        if (tile.AllSee(key, window)) std::swap(visible[unmasked++], visible.back());
      }
    }
    return unmasked;
  }
};

}  // namespace sft
