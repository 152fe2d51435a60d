"""Callbacks, loggers, the Sacred recorder, metrics and plots."""
