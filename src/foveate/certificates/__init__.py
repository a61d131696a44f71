"""Certified defences: double masking against patches, and randomised smoothing in L2."""
