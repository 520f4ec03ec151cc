"""OpenAI's Responses API, over HTTP and over a WebSocket."""
