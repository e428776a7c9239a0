"""Linear layers that train in FP8, over weights of 16 or 32 bits."""
