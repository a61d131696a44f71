"""Loading classifiers: library models, weight files, checkpoints and built-in networks."""
