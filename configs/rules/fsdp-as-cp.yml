# The fsdp axis splits the sequence instead of the batch.
logical_axis_rules:
  - [activation_batch, [data, expert]]
  - [activation_length, [fsdp, context]]
