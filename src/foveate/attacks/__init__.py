"""Adversarial attacks. They propose examples for any `nn.Module`, which a `Judge` verifies."""
