"""Batched environments on the host, in NumPy arrays."""
