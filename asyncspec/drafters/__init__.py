"""Drafters guess the next tokens. Whatever they return or raise, the answer is the same."""
