"""Distances between sets of points, and nearest neighbours."""
