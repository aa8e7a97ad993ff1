# Each logical axis, and the mesh axes that split it. The other rule sets list only what they change.
logical_axis_rules:
  # Weights
  - [embed, [fsdp, expert, context]]
  - [latent, [fsdp, expert, context]]
  - [exp, [expert]]
  - [mlp, [tensor]]
  - [heads, [tensor]]
  - [kv_heads, [tensor]]
  - [vocab, [tensor]]
  - [norm, []]
  - [layers, []]
  # Activations
  - [activation_batch, [data, fsdp, expert]]
  - [activation_length, [context]]
  - [activation_embed, []]
  - [activation_heads, [tensor]]
  - [activation_mlp, [tensor]]
  - [activation_vocab, [tensor]]
