"""Measures error and quality."""
