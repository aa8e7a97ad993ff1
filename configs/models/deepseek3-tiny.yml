# DeepSeek-V3's structure at a size for a laptop. Nobody has trained it.
presets:
  deepseek3-tiny: {repo: null}
config:
  model_type: deepseek_v3
  vocab_size: 4096
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 4
  first_k_dense_replace: 1
  num_attention_heads: 4
  num_key_value_heads: 4
  q_lora_rank: 64
  kv_lora_rank: 32
  qk_nope_head_dim: 32
  qk_rope_head_dim: 16
  v_head_dim: 32
  n_routed_experts: 16
  moe_intermediate_size: 64
  num_experts_per_tok: 4
  n_shared_experts: 1
  n_group: 4
  topk_group: 2
  routed_scaling_factor: 2.5
  max_position_embeddings: 163840
  rope_theta: 10000.0
  rope_scaling: {rope_type: yarn, factor: 40.0, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
