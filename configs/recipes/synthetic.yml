# Defaults for dataset_type=synthetic.
steps: 10
