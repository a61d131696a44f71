"""The foveated texture transform of Gant et al."""
