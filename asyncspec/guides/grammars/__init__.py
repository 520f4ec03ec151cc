"""Each kind of constraint, written as a grammar for llguidance."""
