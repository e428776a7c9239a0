"""Experts on the 8-bit tensor cores."""
