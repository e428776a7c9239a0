"""Linear layers on many rows for Hopper, in Gluon.

The kernel is persistent and warp-specialised. TMA loads the operands. Each consumer warpgroup multiplies 64 rows of a
tile, leaves them in shared memory and starts on the next tile. One more warpgroup runs the epilogue from there,
while that tile is multiplied.
"""
