"""Products with quantised weights, which are decoded in registers on their way to the tensor cores."""
