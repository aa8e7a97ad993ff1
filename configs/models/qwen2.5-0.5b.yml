presets:
  qwen2.5-0.5b: {repo: Qwen/Qwen2.5-0.5B}
  qwen2.5-0.5b-instruct: {repo: Qwen/Qwen2.5-0.5B-Instruct}
config:
  dtype: bfloat16
  model_type: qwen2
  vocab_size: 151936
  hidden_size: 896
  intermediate_size: 4864
  num_hidden_layers: 24
  num_attention_heads: 14
  num_key_value_heads: 2
  rope_theta: 1000000.0
  max_position_embeddings: 32768
  tie_word_embeddings: true
