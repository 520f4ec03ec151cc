"""Which format a model uses for its tool calls and its reasoning. asyncspec.types.format says what a format is."""
