presets:
  gemma2-27b: {repo: google/gemma-2-27b, dtype: float32}
  gemma2-27b-it: {repo: google/gemma-2-27b-it, dtype: bfloat16}
config:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 4608
  intermediate_size: 36864
  num_hidden_layers: 46
  num_attention_heads: 32
  num_key_value_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 144
  sliding_window: 4096
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
  hidden_activation: gelu_pytorch_tanh
  rms_norm_eps: 1.0e-6
  rope_theta: 10000.0
  max_position_embeddings: 8192
  tie_word_embeddings: true
  pad_token_id: 0
