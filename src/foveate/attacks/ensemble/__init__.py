"""The adaptive attacker: a versioned ensemble of attack stages."""
