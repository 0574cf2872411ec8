"""Primitives that the ops are built from. Each has an XLA form that defines it."""
