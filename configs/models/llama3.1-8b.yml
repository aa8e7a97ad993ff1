presets:
  llama3.1-8b: {repo: meta-llama/Llama-3.1-8B}
  llama3.1-8b-instruct: {repo: meta-llama/Llama-3.1-8B-Instruct}
config:
  model_type: llama
  dtype: bfloat16
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  rms_norm_eps: 1.0e-5
  rope_theta: 500000.0
  rope_scaling:
    rope_type: llama3
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
  max_position_embeddings: 131072
  tie_word_embeddings: false
