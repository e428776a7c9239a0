"""Stores and shows results."""
