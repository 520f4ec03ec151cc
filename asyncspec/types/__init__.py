"""The plain data and the protocols that every other part shares."""
