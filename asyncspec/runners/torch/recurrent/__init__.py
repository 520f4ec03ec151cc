"""Gated DeltaNet layers, which keep a state for each sequence instead of keys and values."""
