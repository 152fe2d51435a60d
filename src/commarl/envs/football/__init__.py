"""Google Research Football's academy scenarios, on the real engine."""
