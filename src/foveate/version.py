"""The release number. It is in the source, so that running from PYTHONPATH needs no metadata."""

__version__ = "0.4.0"
