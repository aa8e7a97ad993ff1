# Every mesh axis splits the weights and the batch.
logical_axis_rules:
  - [embed, [data, fsdp, expert, context, tensor]]
  - [latent, [data, fsdp, expert, context, tensor]]
  - [exp, []]
  - [mlp, []]
  - [heads, []]
  - [kv_heads, []]
  - [vocab, []]
  - [activation_batch, [data, fsdp, expert, context, tensor]]
  - [activation_length, []]
  - [activation_heads, []]
  - [activation_mlp, []]
  - [activation_vocab, []]
