"""The routes that describe the server, and the browser demo."""
