"""Clipping by a norm, and the guard that skips bad steps."""
