"""Follows the JSON value in a reply, for what its grammar cannot do: keep items distinct, and say where it steered."""
