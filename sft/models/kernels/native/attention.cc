// The attention kernel's handlers for jax.ffi. They give tiles to XLA's threads.

#include "problem.h"

#define KERNEL "tiles.h"
#include "instruction_sets.h"

namespace sft {

using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;
using Tokens = ffi::Buffer<ffi::S32>;

ffi::Future Run(ffi::ThreadPool& pool, Problem problem, int64_t items, int32_t most_lanes) {
  problem.FindKeyBlocks();
  return RunWorkers(pool, std::move(problem), items, most_lanes);
}

Problem Read(Input q, Input k, Input v, Tokens queries, Tokens keys, float scale, float soft_cap, int32_t window,
             bool in_bfloat16) {
  Problem p = {};
  p.batch = q.dimensions()[0], p.q_length = q.dimensions()[1], p.heads = q.dimensions()[2];
  p.kv_heads = k.dimensions()[k.dimensions().size() - 3], p.kv_length = keys.dimensions()[1];
  p.key_size = k.dimensions().back(), p.value_size = v.dimensions().back();
  p.scale = scale, p.soft_cap = soft_cap, p.window = window, p.in_bfloat16 = in_bfloat16;
  p.q = q.typed_data(), p.k = k.typed_data(), p.v = v.typed_data();
  p.queries = reinterpret_cast<const Token*>(queries.typed_data());
  p.keys = reinterpret_cast<const Token*>(keys.typed_data());
  return p;
}

// The keys and values may be a stack of those of several layers, as in a KV cache.
ffi::Future Forward(ffi::ThreadPool pool, float scale, float soft_cap, int32_t window, int32_t most_lanes,
                    bool in_bfloat16, Input q, Input k, Input v, Tokens queries, Tokens keys,
                    ffi::BufferR0<ffi::S32> layer, Output y, Output logsumexp) {
  Problem p = Read(q, k, v, queries, keys, scale, soft_cap, window, in_bfloat16);
  const int64_t earlier_keys = *layer.typed_data() * p.batch * p.kv_heads * p.kv_length;
  p.k += earlier_keys * p.key_size, p.v += earlier_keys * p.value_size;
  p.y = y->typed_data(), p.logsumexp = logsumexp->typed_data();
  return Run(pool, p, p.batch * p.kv_heads * p.tiles(), most_lanes);
}

ffi::Future Backward(ffi::ThreadPool pool, float scale, float soft_cap, int32_t window, int32_t most_lanes,
                     bool in_bfloat16, Input q, Input k, Input v, Tokens queries, Tokens keys, Input y, Input logsumexp,
                     Input d_y, Output d_q, Output d_k, Output d_v) {
  Problem p = Read(q, k, v, queries, keys, scale, soft_cap, window, in_bfloat16);
  p.y = y.typed_data(), p.logsumexp = logsumexp.typed_data(), p.d_y = d_y.typed_data();
  p.d_q = d_q->typed_data(), p.d_k = d_k->typed_data(), p.d_v = d_v->typed_data();
  p.parts = d_k->dimensions()[2];
  return Run(pool, p, p.batch * p.kv_heads * p.parts, most_lanes);
}

// The arguments that both passes begin with.
auto Common() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<float>("scale")
      .Attr<float>("soft_cap")
      .Attr<int32_t>("window")
      .Attr<int32_t>("most_lanes")
      .Attr<bool>("in_bfloat16")
      .Arg<Input>()
      .Arg<Input>()
      .Arg<Input>()
      .Arg<Tokens>()
      .Arg<Tokens>();
}

}  // namespace sft

using sft::Input;

XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_attention_forward, sft::Forward,
                              sft::Common().Arg<sft::ffi::BufferR0<sft::ffi::S32>>().Ret<Input>().Ret<Input>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sft_attention_backward, sft::Backward,
    sft::Common().Arg<Input>().Arg<Input>().Arg<Input>().Ret<Input>().Ret<Input>().Ret<Input>());
