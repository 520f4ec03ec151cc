"""Start-up, the step, and the asyncio driver that repeats it and streams its events."""
