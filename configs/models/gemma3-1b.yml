presets:
  gemma3-1b: {repo: google/gemma-3-1b-pt}
  gemma3-1b-it: {repo: google/gemma-3-1b-it}
config:
  dtype: bfloat16
  model_type: gemma3_text
  vocab_size: 262144
  hidden_size: 1152
  intermediate_size: 6912
  num_hidden_layers: 26
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 256
  sliding_window: 512
  max_position_embeddings: 32768
