"""The experiments of Gant et al. (2021) on the foveated texture transform (FTT)."""
