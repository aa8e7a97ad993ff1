# Outside the experts, the expert axis splits the batch but not the weights.
logical_axis_rules:
  - [embed, [fsdp, context]]
  - [latent, [fsdp, context]]
