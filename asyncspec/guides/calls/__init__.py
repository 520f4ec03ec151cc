"""Reading tool calls in any format: where they begin, and their arguments as JSON."""
