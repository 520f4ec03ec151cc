"""Runs the same requests against several servers, in alternating rounds, and compares them."""
