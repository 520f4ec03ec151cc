"""The `asyncspec` command."""
