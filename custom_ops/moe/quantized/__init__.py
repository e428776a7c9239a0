"""Experts with quantised weights."""
