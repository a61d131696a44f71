"""Attack goals, the judge that verifies adversarial examples, and its results."""
