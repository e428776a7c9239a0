"""Attention over keys that are also the values."""
