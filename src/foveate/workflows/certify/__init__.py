"""The certify command."""
