"""Value networks, used in training only."""
