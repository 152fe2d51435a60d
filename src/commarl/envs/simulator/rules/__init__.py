"""The rules of the game, as scalar kernels."""
