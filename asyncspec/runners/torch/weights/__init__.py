"""Quantized checkpoints on torch: who reads them, what stays packed, and what the summary says."""
