# The fsdp axis splits the heads, the MLP and the vocabulary instead of the batch.
logical_axis_rules:
  - [embed, [expert, context]]
  - [latent, [expert, context]]
  - [mlp, [fsdp, tensor]]
  - [heads, [fsdp, tensor]]
  - [kv_heads, [fsdp, tensor]]
  - [vocab, [fsdp, tensor]]
  - [activation_batch, [data, expert]]
  - [activation_heads, [fsdp, tensor]]
  - [activation_mlp, [fsdp, tensor]]
  - [activation_vocab, [fsdp, tensor]]
