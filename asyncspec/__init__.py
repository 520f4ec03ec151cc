"""The same answer, a valid answer, and never slower."""
