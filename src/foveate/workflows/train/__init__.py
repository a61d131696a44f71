"""The `train` command: configuration, datasets, the training loop and checkpoints."""
