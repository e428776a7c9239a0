"""Rounding to 8 bits: of rows, of a norm's result, and of blocks with their transposes."""
