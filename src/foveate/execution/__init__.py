"""Running a model: validation, fingerprinting, batching and optimization."""
