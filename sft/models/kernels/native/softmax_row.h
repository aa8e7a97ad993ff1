// The softmax of one token's logits. softmax.cc compiles this once for each instruction set.

class Worker {
 public:
  explicit Worker(const Logits& problem) : p_(problem), row_((problem.vocab + kBlock - 1) / kBlock * kBlock) {}

  TARGET void Run(int64_t token) {
    float *logits = p_.logits + token * p_.vocab, *first = row_.data(), *end = first + row_.size();
    const float weight = p_.weights[token], cap = p_.soft_cap;
    p_.log_probs[token] = p_.leads[token] = p_.greedy[token] = 0;
    if (weight == 0) {
      if (p_.with_gradient) std::fill_n(logits, p_.vocab, 0.0f);
      return;
    }
    std::copy_n(logits, p_.vocab, first);
    for (float* at = first; at < end && cap != 0; at += kLanes) Store(at, Tanh(Load(at) / cap) * cap);
    std::fill(first + p_.vocab, end, -INFINITY);

    const int64_t target = std::clamp<int64_t>(p_.targets[token], 0, p_.vocab - 1);
    const float target_logit = row_[target], max_logit = Greatest();
    const double denominator = SumOfExp(max_logit);
    const double log_prob = target_logit - max_logit - std::log(denominator);
    p_.log_probs[token] = log_prob;
    if (!p_.with_gradient) {
      float* best = std::find(first, first + p_.vocab - 1, max_logit);
      *best = -INFINITY;
      p_.greedy[token] = best - first, p_.leads[token] = max_logit - Greatest();
      return;
    }

    const float scale = weight / denominator, inverse_cap = cap == 0 ? 0 : 1 / cap;
    for (float* at = first; at < end; at += kLanes) {
      Floats gradient = Exp(Load(at) - max_logit) * scale, share = Load(at) * inverse_cap;
      Store(at, cap == 0 ? gradient : gradient * (1.0f - share * share));
    }
    const float share = target_logit * inverse_cap;
    row_[target] = std::expm1(log_prob) * weight * (1 - share * share);
    std::copy_n(first, p_.vocab, logits);
  }

 private:
  // This many values are summed in float32, and those sums in float64.
  static constexpr int kBlock = 256;

  TARGET float Greatest() const {
    Floats greatest = Floats{} - INFINITY;
    for (size_t at = 0; at < row_.size(); at += kLanes) greatest = Max(Load(&row_[at]), greatest);
    float result = greatest[0];
    for (int lane = 1; lane < kLanes; ++lane) result = std::max(result, float{greatest[lane]});
    return result;
  }

  TARGET double SumOfExp(float shift) const {
    double total = 0;
    for (size_t start = 0; start < row_.size(); start += kBlock) {
      Floats sum = {};
      for (int at = 0; at < kBlock; at += kLanes) sum += Exp(Load(&row_[start + at]) - shift);
      for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
    }
    return total;
  }

  const Logits& p_;
  // The capped logits, padded to whole blocks.
  std::vector<float> row_;
};
