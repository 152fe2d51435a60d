"""Reading, merging and validating settings."""
