"""Positions in a constraint, each of which knows the tokens that may come next."""
