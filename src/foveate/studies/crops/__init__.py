"""The experiments of Luo et al. (2015), and attacks on held-out foveations."""
