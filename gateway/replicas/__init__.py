"""Several engines behind one gateway. Ray Serve places and restarts them."""
