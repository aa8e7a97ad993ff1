presets:
  gemma2-2b: {repo: google/gemma-2-2b, dtype: float32}
  gemma2-2b-it: {repo: google/gemma-2-2b-it, dtype: bfloat16}
config:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  query_pre_attn_scalar: 256
  sliding_window: 4096
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
  hidden_activation: gelu_pytorch_tanh
  rms_norm_eps: 1.0e-6
  rope_theta: 10000.0
  max_position_embeddings: 8192
  tie_word_embeddings: true
  pad_token_id: 0
