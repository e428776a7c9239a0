"""Tiles of the suppression kernels."""

# The boxes of a block: one for each bit of an int64.
BLOCK = 64
MARK_WARPS = 4
# The sweep is one program, which waits for each load. So it reads a block's overlaps with this many blocks at once.
SWEEP_WORDS = 64
SWEEP_WARPS = 4
