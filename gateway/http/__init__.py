"""What every protocol needs: connections, access, limits, errors, SSE, metrics and a request's life."""
