"""Runners execute a step's plan on a model."""
