presets:
  gemma2-9b: {repo: google/gemma-2-9b, dtype: float32}
  gemma2-9b-it: {repo: google/gemma-2-9b-it, dtype: bfloat16}
config:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 3584
  intermediate_size: 14336
  num_hidden_layers: 42
  num_attention_heads: 16
  num_key_value_heads: 8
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
