"""Reading weight files without executing their code."""
