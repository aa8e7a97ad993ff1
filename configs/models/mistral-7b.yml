presets:
  mistral-7b: {repo: mistralai/Mistral-7B-v0.3}
  mistral-7b-instruct: {repo: mistralai/Mistral-7B-Instruct-v0.3}
config:
  dtype: bfloat16
  model_type: mistral
  vocab_size: 32768
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  sliding_window: null
  rms_norm_eps: 1.0e-5
  rope_theta: 1000000.0
  max_position_embeddings: 32768
