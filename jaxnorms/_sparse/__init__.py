"""Sparse rows: the type, the transform that produces it, and lazy optimizer steps."""
