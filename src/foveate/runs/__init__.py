"""Run directories: stored results, locks, resumption and distribution over processes."""
