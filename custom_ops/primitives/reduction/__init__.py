"""Sums and dot products."""
