"""The controller maps observations and hidden states to actions."""
