"""Sparse rows: the type, reading rows of a table, and adding gradients up."""
