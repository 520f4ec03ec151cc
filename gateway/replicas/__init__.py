"""Several engines behind one gateway. Ray Serve places and restarts them; only `app` and `cluster` know of Ray."""
