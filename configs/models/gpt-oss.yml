config:
  model_type: gpt_oss
  dtype: bfloat16
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  max_position_embeddings: 131072
  pad_token_id: 199999
presets:
  gpt-oss-20b: {repo: openai/gpt-oss-20b, num_hidden_layers: 24, num_local_experts: 32}
  gpt-oss-120b: {repo: openai/gpt-oss-120b, num_hidden_layers: 36, num_local_experts: 128}
