"""Guides turn a constraint into the set of tokens allowed at each position."""
