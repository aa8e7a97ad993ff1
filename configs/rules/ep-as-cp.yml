# The expert axis splits the sequence instead of the batch.
logical_axis_rules:
  - [activation_batch, [data, fsdp]]
  - [activation_length, [expert, context]]
