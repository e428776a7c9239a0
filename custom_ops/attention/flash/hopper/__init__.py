"""Attention for Hopper, in Gluon.

The kernels are persistent and warp-specialised: a program stays on its SM and takes one work tile after another. That
is its own block of queries (or, for dK and dV, of keys), past which the other side's blocks are streamed. One producer
warp schedules the tiles and loads their operands by TMA. Two consumer warpgroups each own 64 rows of the tile, and
multiply. They share nothing but the pipelines in shared memory.
"""
