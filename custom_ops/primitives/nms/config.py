"""Tiles of the suppression kernels."""

# The boxes of a block: one for each bit of an int64.
BLOCK = 64
MASK_WARPS = 1
# Every block waits for the one before it, and the sums of a single warp take no barriers.
SWEEP_WARPS = 1
