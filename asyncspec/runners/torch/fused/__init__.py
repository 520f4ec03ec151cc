"""Our own pass through the common decoders, with about ten operators in a layer."""
