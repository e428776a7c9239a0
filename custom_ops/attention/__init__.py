"""Softmax attention, and its caches."""
