"""One module or subpackage for each command."""
