"""Benchmarks and load tests, run from a checkout."""
