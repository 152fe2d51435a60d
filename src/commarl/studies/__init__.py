"""Tools that operate on many runs: sweeps, reports and message analysis."""
