// The loss's softmax for jax.ffi. It reads the logits once, and writes their gradient over them.

#include <cstdint>
#include <vector>

namespace sft {

// `logits` is [tokens, vocab], and the other arrays have a value for each token.
struct Logits {
  int64_t vocab;
  float soft_cap;
  bool with_gradient;
  const int32_t* targets;
  const float* weights;
  float *logits, *log_probs, *leads;
  int32_t* greedy;
};

}  // namespace sft

#define KERNEL "softmax_row.h"
#include "instruction_sets.h"

namespace sft {

using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

// `d_logits` is the same buffer as `logits`.
ffi::Future Softmax(ffi::ThreadPool pool, float soft_cap, bool with_gradient, int32_t most_lanes, Input logits,
                    ffi::Buffer<ffi::S32> targets, Input weights, Output d_logits, Output log_probs,
                    ffi::ResultBuffer<ffi::S32> greedy, Output leads) {
  Logits p = {logits.dimensions().back(), soft_cap, with_gradient, targets.typed_data(), weights.typed_data()};
  p.logits = d_logits->typed_data(), p.log_probs = log_probs->typed_data(), p.leads = leads->typed_data();
  p.greedy = greedy->typed_data();
  return RunWorkers(pool, p, targets.element_count(), most_lanes);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_softmax, Softmax,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<float>("soft_cap")
                                  .Attr<bool>("with_gradient").Attr<int32_t>("most_lanes")
                                  .Arg<Input>().Arg<ffi::Buffer<ffi::S32>>().Arg<Input>()
                                  .Ret<Input>().Ret<Input>().Ret<ffi::Buffer<ffi::S32>>().Ret<Input>());

}  // namespace sft
