"""Reading runs, and grouping them into suites and methods."""
