"""Checks that a running asyncspec server holds up: a soak, a flood of connections, and ten-fold inputs."""
