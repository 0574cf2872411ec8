"""Norms, distances and means, of arrays and of trees."""
