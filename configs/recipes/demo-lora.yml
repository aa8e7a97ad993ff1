# Replaces keys of demo.yml when LoRA is on.
learning_rate: 1.0e-3
