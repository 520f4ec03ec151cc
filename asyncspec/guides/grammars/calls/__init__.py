"""The grammar of tool calls, in any format."""
