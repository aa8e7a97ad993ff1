// Flash attention for one KV head and one tile of queries. attention.cc compiles this once for each instruction set.
//
// Scores are [keys, queries], with the queries along a vector. The softmax then sums whole vectors, and the keys of a
// chunk may be any that are visible, wherever they lie in the row. Names that end in _t are [size, queries].

class Worker {
 public:
  explicit Worker(const Problem& problem)
      : p_(problem),
        key_size_(problem.key_size),
        value_size_(problem.value_size),
        memory_((4 * kTileQueries + 2 * kChunkKeys) * (key_size_ + value_size_) + PairsSize() + kAlignment) {
    float* next = memory_.data() + -(reinterpret_cast<uintptr_t>(memory_.data()) / sizeof(float)) % kAlignment;
    for (float** buffer : {&q_, &q_t_, &d_q_, &d_q_t_}) *buffer = std::exchange(next, next + kTileQueries * key_size_);
    for (float** buffer : {&y_, &y_t_, &d_y_, &d_y_t_}) {
      *buffer = std::exchange(next, next + kTileQueries * value_size_);
    }
    gathered_k_ = std::exchange(next, next + kChunkKeys * key_size_);
    gathered_v_ = std::exchange(next, next + kChunkKeys * value_size_);
    pairs_ = reinterpret_cast<int32_t*>(std::exchange(next, next + PairsSize()));
    of_chunk_ = next;
  }

  void Run(int64_t item) { p_.d_y ? Backward(item) : Forward(item); }

  // An item is a tile of a KV head. The last tiles see the most keys, so they come first.
  TARGET void Forward(int64_t item) {
    BeginTile(item / p_.tiles(), p_.tiles() - 1 - item % p_.tiles());
    PrefetchTile(p_.y, value_size_);
    std::fill_n(y_t_, kTileQueries * value_size_, 0.0f);
    // The running maximum starts above kMaskValue, so masked keys get no weight even before any unmasked one.
    Floats max_score[kVectors], denominator[kVectors] = {};
    for (Floats& x : max_score) x = Floats{} + kMaskValue / 2;
    for (size_t start = 0; start < visible_.size(); start += kChunkKeys) {
      BeginChunk(start);
      AddToSoftmax(max_score, denominator);
      Product<true>(value_size_, keys_, kTileQueries, v_, 1, value_size_, scores_, y_t_);
    }
    Transpose(y_t_, value_size_, kTileQueries, y_);
    for (int i = 0; i < queries_; ++i) {
      const float total = denominator[i / kLanes][i % kLanes], sum = total == 0 ? 1 : total;
      p_.logsumexp[index_[i]] = max_score[i / kLanes][i % kLanes] + std::log(sum);
      WriteQuery(i, y_, 1 / sum, value_size_, p_.y);
    }
  }

  // An item is a part of a KV head's tiles, with sums of its own for the keys and the values. Large parts come first.
  TARGET void Backward(int64_t item) {
    const int64_t row_and_head = item % (p_.batch * p_.kv_heads), part = item / (p_.batch * p_.kv_heads);
    const int64_t first_key = (row_and_head * p_.parts + part) * p_.kv_length;
    float *d_k = p_.d_k + first_key * key_size_, *d_v = p_.d_v + first_key * value_size_;
    std::fill_n(d_k, p_.kv_length * key_size_, 0.0f);
    std::fill_n(d_v, p_.kv_length * value_size_, 0.0f);
    for (int64_t tile = 0; tile < p_.tiles(); ++tile) {
      if (p_.PartOf(tile) != part) continue;
      BeginTile(row_and_head, tile);
      PrefetchTile(p_.y, value_size_), PrefetchTile(p_.d_q, key_size_);
      ReadTile(p_.d_y, 1, value_size_, d_y_, d_y_t_);
      std::fill_n(d_q_t_, kTileQueries * key_size_, 0.0f);
      // FlashAttention's delta: each query's sum over keys of probability times the probability's gradient.
      float logsumexp[kTileQueries] = {}, delta[kTileQueries] = {};
      for (int i = 0; i < queries_; ++i) {
        logsumexp[i] = p_.logsumexp[index_[i]];
        delta[i] = Dot(d_y_ + i * value_size_, p_.y + index_[i] * value_size_, value_size_);
      }
      for (size_t start = 0; start < visible_.size(); start += kChunkKeys) {
        BeginChunk(start);
        Product<false>(keys_, value_size_, kTileQueries, v_, value_size_, 1, d_y_t_, d_scores_);
        PullBackSoftmax(logsumexp, delta);
        Product<true>(key_size_, keys_, kTileQueries, k_, 1, key_size_, d_scores_, d_q_t_);
        AddToKeys(d_scores_, q_, key_size_, d_k);
        AddToKeys(scores_, d_y_, value_size_, d_v);
      }
      Transpose(d_q_t_, key_size_, kTileQueries, d_q_);
      for (int i = 0; i < queries_; ++i) WriteQuery(i, d_q_, p_.scale, key_size_, p_.d_q);
    }
  }

 private:
  static constexpr float kMaskValue = -1e30f;
  static constexpr int kAlignment = 16;  // In floats: a cache line.
  static constexpr int kVectors = kTileQueries / kLanes;

  // Room for any two of a chunk's keys or values, a tile's queries, and their scores, in bfloat16.
  int PairsSize() const {
    return ((kChunkKeys + kTileQueries) * std::max(key_size_, value_size_) + kChunkKeys * kTileQueries) / 2;
  }

  // As Multiply.
  template <bool kAccumulate, typename... Arguments>
  TARGET void Product(Arguments... arguments) {
#ifdef HAS_BFLOAT16
    if (p_.in_bfloat16) return MultiplyInBfloat16<kAccumulate>(arguments..., pairs_);
#endif
    Multiply<kAccumulate>(arguments...);
  }

  // Reads the tile's queries, scaled, and finds their visible keys. `row_and_head` counts the KV heads of all rows.
  TARGET void BeginTile(int64_t row_and_head, int64_t tile) {
    const int64_t group = p_.group(), first = tile * kTileQueries;
    row_ = row_and_head / p_.kv_heads, kv_head_ = row_and_head % p_.kv_heads;
    queries_ = std::min<int64_t>(kTileQueries, p_.q_length * group - first);
    Token tokens[kTileQueries] = {};
    for (int i = 0; i < queries_; ++i) {
      const int64_t token = row_ * p_.q_length + (first + i) / group;
      tokens[i] = p_.queries[token], index_[i] = token * p_.heads + kv_head_ * group + (first + i) % group;
    }
    PrefetchTile(p_.q, key_size_);
    if (p_.d_y) PrefetchTile(p_.d_y, value_size_);
    for (int i = 0; i < kTileQueries; ++i) {
      order_[i] = tokens[i].order, position_[i] = tokens[i].position, segment_[i] = tokens[i].segment;
    }
    unmasked_ = p_.FindVisibleKeys(row_, Bounds(tokens, queries_), visible_);
    ReadTile(p_.q, p_.scale, key_size_, q_, q_t_);
  }

  // Takes the next visible keys and their values, and computes their scores. Unless they are a run, they are gathered.
  TARGET void BeginChunk(size_t start) {
    chunk_ = visible_.data() + start, keys_ = std::min<size_t>(kChunkKeys, visible_.size() - start);
    is_run_ = keys_ == kChunkKeys;
    for (int j = 1; j < keys_; ++j) is_run_ &= chunk_[j] == chunk_[0] + j;
    k_ = OfChunk(p_.k, key_size_, gathered_k_), v_ = OfChunk(p_.v, value_size_, gathered_v_);
    Product<false>(keys_, key_size_, kTileQueries, k_, key_size_, 1, q_t_, scores_);
    if (p_.soft_cap != 0) CapScores();
    MaskScores();
  }

  // Gives kMaskValue to the scores of queries that do not attend to a key: the rule of attention_mask in mask.py.
  TARGET void MaskScores() {
    const int32_t window = p_.window;
    for (int j = std::clamp<int64_t>(unmasked_ - (chunk_ - visible_.data()), 0, keys_); j < keys_; ++j) {
      const Token key = p_.keys[row_ * p_.kv_length + chunk_[j]];
      for (int lane = 0; lane < kTileQueries; lane += kLanes) {
        Ints order = Load<Ints>(order_ + lane), distance = Load<Ints>(position_ + lane) - key.position;
        Ints attends = (order >= key.order) & (order < key.subtree_end) & (Load<Ints>(segment_ + lane) == key.segment) &
                       ((distance < window) | (order == key.order));
        float* at = scores_ + j * kTileQueries + lane;
        Store(at, Where(attends, Load(at), Floats{} + kMaskValue));
      }
    }
  }

  // Applies the soft cap to the scores, and keeps its derivative.
  TARGET void CapScores() {
    const float cap = p_.soft_cap;
    for (int at = 0; at < keys_ * kTileQueries; at += kLanes) {
      Floats share = Tanh(Load(scores_ + at) / cap);
      Store(scores_ + at, share * cap);
      Store(cap_slopes_ + at, 1.0f - share * share);
    }
  }

  // The online softmax: turns the chunk's scores into weights, and rescales the sums so far.
  TARGET void AddToSoftmax(Floats* max_score, Floats* denominator) {
    const int keys = keys_;
    Floats new_max[kVectors], rescale[kVectors], sum[kVectors] = {};
    std::copy_n(max_score, kVectors, new_max);
    for (int j = 0; j < keys; ++j) {
      for (int v = 0; v < kVectors; ++v) new_max[v] = Max(Load(scores_ + j * kTileQueries + v * kLanes), new_max[v]);
    }
    for (int j = 0; j < keys; ++j) {
      for (int v = 0; v < kVectors; ++v) {
        float* at = scores_ + j * kTileQueries + v * kLanes;
        Floats weight = Exp(Load(at) - new_max[v]);
        Store(at, weight);
        sum[v] += weight;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      rescale[v] = Exp(max_score[v] - new_max[v]);
      max_score[v] = new_max[v], denominator[v] = denominator[v] * rescale[v] + sum[v];
    }
    for (float *at = y_t_, *end = y_t_ + value_size_ * kTileQueries; at < end; at += kTileQueries) {
      for (int v = 0; v < kVectors; ++v) Store(at + v * kLanes, Load(at + v * kLanes) * rescale[v]);
    }
  }

  // Turns the scores into probabilities, and the probabilities' gradients into the scores'.
  TARGET void PullBackSoftmax(const float* logsumexp, const float* delta) {
    const int keys = keys_;
    for (int j = 0; j < keys; ++j) {
      for (int lane = 0, at = j * kTileQueries; lane < kTileQueries; lane += kLanes, at += kLanes) {
        Floats probability = Exp(Load(scores_ + at) - Load(logsumexp + lane));
        Store(scores_ + at, probability);
        Store(d_scores_ + at, probability * (Load(d_scores_ + at) - Load(delta + lane)));
      }
    }
    for (int at = 0; at < keys * kTileQueries && p_.soft_cap != 0; at += kLanes) {
      Store(d_scores_ + at, Load(d_scores_ + at) * Load(cap_slopes_ + at));
    }
  }

  // The chunk's part of the keys or of the values.
  TARGET const float* OfChunk(const float* array, int size, float* gathered) const {
    const float* of_head = array + (row_ * p_.kv_heads + kv_head_) * p_.kv_length * size;
    if (is_run_) return of_head + int64_t{chunk_[0]} * size;
    for (int j = 0; j < keys_; ++j) {
      const float* from = of_head + int64_t{chunk_[j]} * size;
      float* to = gathered + j * size;
      for (int d = 0; d < size; d += kTileQueries) {
        for (int lane = 0; lane < kTileQueries; lane += kLanes) Store(to + d + lane, Load(from + d + lane));
      }
    }
    return gathered;
  }

  // A head's rows lie far apart, so the processor would wait for each in turn.
  void PrefetchTile(const float* array, int size) const {
    for (int i = 0; i < queries_; ++i) {
      for (int d = 0; d < size; d += kAlignment) __builtin_prefetch(array + index_[i] * size + d);
    }
  }

  // Copies the tile's part of an array of heads, times `factor`, by rows and transposed. Missing queries are zeros.
  TARGET void ReadTile(const float* array, float factor, int size, float* rows, float* transposed) const {
    std::fill(rows + queries_ * size, rows + kTileQueries * size, 0.0f);
    for (int i = 0; i < queries_; ++i) {
      const float* from = array + index_[i] * size;
      for (int d = 0; d < size; d += kLanes) Store(rows + i * size + d, Load(from + d) * factor);
    }
    Transpose(rows, kTileQueries, size, transposed);
  }

  // Writes query i of the tile to an array of heads, from `rows` and times `factor`.
  TARGET void WriteQuery(int i, const float* rows, float factor, int size, float* array) const {
    float* to = array + index_[i] * size;
    for (int d = 0; d < size; d += kLanes) Store(to + d, Load(rows + i * size + d) * factor);
  }

  // Adds `weights` times `of_tile` to the sums of the chunk's keys.
  TARGET void AddToKeys(const float* weights, const float* of_tile, int size, float* sums) {
    if (is_run_) {
      return Product<true>(keys_, queries_, size, weights, kTileQueries, 1, of_tile, sums + int64_t{chunk_[0]} * size);
    }
    Product<false>(keys_, queries_, size, weights, kTileQueries, 1, of_tile, of_chunk_);
    for (int j = 0; j < keys_; ++j) {
      float *to = sums + int64_t{chunk_[j]} * size, *from = of_chunk_ + j * size;
      for (int d = 0; d < size; d += kLanes) Store(to + d, Load(to + d) + Load(from + d));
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
  int64_t row_, kv_head_, unmasked_;
  int queries_;
  int64_t index_[kTileQueries];  // Of each query, among the heads of all tokens.
  int32_t order_[kTileQueries], position_[kTileQueries], segment_[kTileQueries];
  std::vector<int32_t> visible_;
  float *q_, *q_t_, *d_q_, *d_q_t_, *y_, *y_t_, *d_y_, *d_y_t_;
  // The chunk.
  const int32_t* chunk_;
  int keys_;
  bool is_run_;  // Whether it is full, and its keys follow one another in the row.
  const float *k_, *v_;
  float *gathered_k_, *gathered_v_, *of_chunk_;
  int32_t* pairs_;
  alignas(64) float scores_[kChunkKeys * kTileQueries] = {}, d_scores_[kChunkKeys * kTileQueries] = {};
  alignas(64) float cap_slopes_[kChunkKeys * kTileQueries];
};
