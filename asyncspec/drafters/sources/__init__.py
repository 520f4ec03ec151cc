"""The drafters themselves, and the indexes that they look guesses up in."""
