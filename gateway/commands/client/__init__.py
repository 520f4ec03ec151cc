"""`asyncspec chat` and `asyncspec complete`, which talk to a running server."""
