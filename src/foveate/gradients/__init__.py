"""Backward passes for models that mask their gradients."""
