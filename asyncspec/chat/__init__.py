"""Conversations in, replies out: templates, tool calls and reasoning."""
