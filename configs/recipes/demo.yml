# Defaults when no training data is given: sized so that SmolLM2-135M takes a few minutes on two cores.
steps: 24
max_target_length: 512
learning_rate: 1.0e-4
eval_interval: 12
