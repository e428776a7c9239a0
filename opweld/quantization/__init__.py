"""Packed weights in whole models: quantising, loading and saving them."""
