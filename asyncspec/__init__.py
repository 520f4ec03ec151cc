"""The same answer, a valid answer, and never slower."""

__version__ = "0.1.0"
