"""Runners step environments with the actions of a controller."""
