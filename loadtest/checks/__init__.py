"""Checks that a running asyncspec server holds up: a soak, a flood, greedy neighbours, and ten-fold inputs."""
