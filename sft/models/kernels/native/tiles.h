// Flash attention for one head and one tile of queries. attention.cc includes this once for each instruction set.
//
// Scores are [keys, queries], with the queries along a vector. The softmax then sums whole vectors, and the keys of a
// chunk may be any that are visible, wherever they lie in the row. Names that end in _t are [size, queries].

class Worker {
 public:
  explicit Worker(const Problem& problem)
      : p_(problem),
        key_size_(problem.key_size),
        value_size_(problem.value_size),
        memory_((4 * kTileQueries + 2 * kChunkKeys) * (key_size_ + value_size_) + kAlignment) {
    float* next = memory_.data() + -(reinterpret_cast<uintptr_t>(memory_.data()) / sizeof(float)) % kAlignment;
    for (float** buffer : {&q_, &q_t_, &d_q_t_}) *buffer = std::exchange(next, next + kTileQueries * key_size_);
    for (float** buffer : {&y_t_, &d_y_, &d_y_t_}) *buffer = std::exchange(next, next + kTileQueries * value_size_);
    for (float** buffer : {&k_, &d_k_}) *buffer = std::exchange(next, next + kChunkKeys * key_size_);
    for (float** buffer : {&v_, &d_v_}) *buffer = std::exchange(next, next + kChunkKeys * value_size_);
  }

  // An item is a tile of a head. The last tiles see the most keys, so they come first.
  TARGET void Forward(int64_t item) {
    BeginTile(item / p_.tiles(), p_.tiles() - 1 - item % p_.tiles());
    std::fill_n(y_t_, kTileQueries * value_size_, 0.0f);
    // The running maximum starts above kMaskValue, so masked keys get no weight even before any unmasked one.
    float max_score[kTileQueries], denominator[kTileQueries] = {};
    std::fill_n(max_score, kTileQueries, kMaskValue / 2);
    for (size_t start = 0; start < visible_.size(); start += kChunkKeys) {
      BeginChunk(start);
      for (int lane = 0; lane < kTileQueries; lane += kLanes) AddToSoftmax(lane, max_score + lane, denominator + lane);
      Multiply<true>(value_size_, keys_, kTileQueries, v_, 1, value_size_, scores_, y_t_);
    }
    for (int i = 0; i < queries_; ++i) {
      float sum = denominator[i] == 0 ? 1 : denominator[i];
      p_.logsumexp[QueryIndex(i)] = max_score[i] + std::log(sum);
      WriteColumn(y_t_ + i, 1 / sum, value_size_, p_.y + QueryIndex(i) * value_size_);
    }
  }

  // An item is a part of a head: every `parts`-th tile, with sums of its own for the keys and the values.
  TARGET void Backward(int64_t item) {
    float *d_k = p_.d_k + item * p_.kv_length * key_size_, *d_v = p_.d_v + item * p_.kv_length * value_size_;
    std::fill_n(d_k, p_.kv_length * key_size_, 0.0f);
    std::fill_n(d_v, p_.kv_length * value_size_, 0.0f);
    for (int64_t tile = item % p_.parts; tile < p_.tiles(); tile += p_.parts) {
      BeginTile(item / p_.parts, tile);
      ReadTile(p_.d_y, 1, value_size_, d_y_, d_y_t_);
      std::fill_n(d_q_t_, kTileQueries * key_size_, 0.0f);
      // FlashAttention's delta: each query's sum over keys of probability times the probability's gradient.
      float logsumexp[kTileQueries] = {}, delta[kTileQueries] = {};
      for (int i = 0; i < queries_; ++i) {
        logsumexp[i] = p_.logsumexp[QueryIndex(i)];
        delta[i] = Dot(d_y_ + i * value_size_, p_.y + QueryIndex(i) * value_size_, value_size_);
      }
      for (size_t start = 0; start < visible_.size(); start += kChunkKeys) {
        BeginChunk(start);
        Multiply<false>(keys_, value_size_, kTileQueries, v_, value_size_, 1, d_y_t_, d_scores_);
        for (int lane = 0; lane < kTileQueries; lane += kLanes) {
          PullBackSoftmax(lane, Load(logsumexp + lane), Load(delta + lane));
        }
        Multiply<true>(key_size_, keys_, kTileQueries, k_, 1, key_size_, d_scores_, d_q_t_);
        Multiply<false>(keys_, queries_, key_size_, d_scores_, kTileQueries, 1, q_, d_k_);
        Multiply<false>(keys_, queries_, value_size_, scores_, kTileQueries, 1, d_y_, d_v_);
        AddToKeys(d_k_, key_size_, d_k);
        AddToKeys(d_v_, value_size_, d_v);
      }
      for (int i = 0; i < queries_; ++i) {
        WriteColumn(d_q_t_ + i, p_.scale, key_size_, p_.d_q + QueryIndex(i) * key_size_);
      }
    }
  }

 private:
  static constexpr float kMaskValue = -1e30f;
  static constexpr int kAlignment = 16;  // In floats: a cache line.

  // Reads the tile's queries, scaled, and finds their visible keys. `row_and_head` counts the heads of all rows.
  TARGET void BeginTile(int64_t row_and_head, int64_t tile) {
    row_ = row_and_head / p_.heads, head_ = row_and_head % p_.heads, first_query_ = tile * kTileQueries;
    queries_ = std::min<int64_t>(kTileQueries, p_.q_length - first_query_);
    const Token* tokens = p_.queries + row_ * p_.q_length + first_query_;
    for (int i = 0; i < kTileQueries; ++i) {
      Token token = i < queries_ ? tokens[i] : Token{};
      order_[i] = token.order, position_[i] = token.position, segment_[i] = token.segment;
    }
    p_.FindVisibleKeys(row_, Bounds(tokens, queries_), visible_);
    ReadTile(p_.q, p_.scale, key_size_, q_, q_t_);
  }

  // Gathers the next visible keys and their values, and computes their scores, before the soft cap and the mask.
  TARGET void BeginChunk(size_t start) {
    chunk_ = visible_.data() + start, keys_ = std::min<size_t>(kChunkKeys, visible_.size() - start);
    int64_t kv_head = head_ / (p_.heads / p_.kv_heads);
    for (int j = 0; j < keys_; ++j) {
      int64_t index = (row_ * p_.kv_length + chunk_[j]) * p_.kv_heads + kv_head;
      for (int d = 0; d < key_size_; d += kLanes) Store(k_ + j * key_size_ + d, Load(p_.k + index * key_size_ + d));
      for (int d = 0; d < value_size_; d += kLanes) {
        Store(v_ + j * value_size_ + d, Load(p_.v + index * value_size_ + d));
      }
    }
    Multiply<false>(keys_, key_size_, kTileQueries, k_, key_size_, 1, q_t_, scores_);
  }

  // Which of a vector of queries attend to the chunk's key j: the rule of attention_mask in mask.py.
  TARGET Ints Mask(int j, int lane) const {
    const Token& key = p_.keys[row_ * p_.kv_length + chunk_[j]];
    Ints order = Load<Ints>(order_ + lane), distance = Load<Ints>(position_ + lane) - key.position;
    return (order >= key.order) & (order < key.subtree_end) & (Load<Ints>(segment_ + lane) == key.segment) &
           ((distance < p_.window) | (order == key.order));
  }

  TARGET Floats Capped(Floats score) const {
    return p_.soft_cap == 0 ? score : Tanh(score / p_.soft_cap) * p_.soft_cap;
  }

  // The online softmax, for a vector of queries: turns the chunk's scores into weights, and rescales the sums so far.
  TARGET void AddToSoftmax(int lane, float* max_score, float* denominator) {
    Floats old_max = Load(max_score), new_max = old_max;
    for (int j = 0; j < keys_; ++j) {
      float* at = scores_ + j * kTileQueries + lane;
      Floats score = Where(Mask(j, lane), Capped(Load(at)), Floats{} + kMaskValue);
      Store(at, score);
      new_max = Where(score > new_max, score, new_max);
    }
    Floats rescale = Exp(old_max - new_max), sum = {};
    for (float* at = scores_ + lane; at < scores_ + keys_ * kTileQueries; at += kTileQueries) {
      Floats weight = Exp(Load(at) - new_max);
      Store(at, weight);
      sum += weight;
    }
    for (float* at = y_t_ + lane; at < y_t_ + value_size_ * kTileQueries; at += kTileQueries) {
      Store(at, Load(at) * rescale);
    }
    Store(max_score, new_max);
    Store(denominator, Load(denominator) * rescale + sum);
  }

  // For a vector of queries: turns the scores into probabilities, and the probabilities' gradients into the scores'.
  TARGET void PullBackSoftmax(int lane, Floats logsumexp, Floats delta) {
    for (int j = 0, at = lane; j < keys_; ++j, at += kTileQueries) {
      Floats score = Capped(Load(scores_ + at));
      Floats probability = Exp(Where(Mask(j, lane), score - logsumexp, Floats{} + kMaskValue));
      Floats d_score = probability * (Load(d_scores_ + at) - delta);
      if (p_.soft_cap != 0) d_score *= 1.0f - score * score / (p_.soft_cap * p_.soft_cap);
      Store(scores_ + at, probability);
      Store(d_scores_ + at, d_score);
    }
  }

  int64_t QueryIndex(int i) const { return (row_ * p_.q_length + first_query_ + i) * p_.heads + head_; }

  // Copies the tile's part of an array of heads, times `factor`, by rows and transposed. Missing queries are zeros.
  TARGET void ReadTile(const float* array, float factor, int size, float* rows, float* transposed) const {
    for (int i = 0; i < kTileQueries; ++i) {
      for (int d = 0; d < size; d += kLanes) {
        Store(rows + i * size + d, i < queries_ ? Load(array + QueryIndex(i) * size + d) * factor : Floats{});
      }
      for (int d = 0; d < size; ++d) transposed[d * kTileQueries + i] = rows[i * size + d];
    }
  }

  TARGET static void WriteColumn(const float* column, float factor, int size, float* to) {
    for (int d = 0; d < size; ++d) to[d] = column[d * kTileQueries] * factor;
  }

  TARGET void AddToKeys(const float* of_chunk, int size, float* of_row) const {
    for (int j = 0; j < keys_; ++j) {
      float* to = of_row + int64_t{chunk_[j]} * size;
      for (int d = 0; d < size; d += kLanes) Store(to + d, Load(to + d) + Load(of_chunk + j * size + d));
    }
  }

  TARGET static float Dot(const float* a, const float* b, int size) {
    Floats products = {};
    for (int d = 0; d < size; d += kLanes) products += Load(a + d) * Load(b + d);
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += products[lane];
    return sum;
  }

  const Problem& p_;
  const int key_size_, value_size_;
  std::vector<float> memory_;
  // The tile.
  int64_t row_, head_, first_query_;
  int queries_;
  int32_t order_[kTileQueries], position_[kTileQueries], segment_[kTileQueries];
  std::vector<int32_t> visible_;
  float *q_, *q_t_, *d_q_t_, *y_t_, *d_y_, *d_y_t_;
  // The chunk.
  const int32_t* chunk_;
  int keys_;
  float *k_, *d_k_, *v_, *d_v_;
  alignas(64) float scores_[kChunkKeys * kTileQueries] = {}, d_scores_[kChunkKeys * kTileQueries] = {};
};
