"""The HTTP and WebSocket front of the engine, and its command line."""
