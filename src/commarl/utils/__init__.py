"""File, table and statistics helpers that are independent of reinforcement learning."""
