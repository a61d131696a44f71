"""Errors, keyed random numbers, and device and tracing utilities."""
