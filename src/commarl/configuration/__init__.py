"""Resolves config files and overrides into a typed, validated config."""
