"""Softmax over rows of any width."""
