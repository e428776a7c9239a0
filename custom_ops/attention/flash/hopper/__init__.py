"""Attention for Hopper, in Gluon.

A program stays on its multiprocessor and takes one job after another. A job is a tile of queries (or, in backward, of
keys) and the line of the other side's tiles that it meets. One warp plans the jobs and loads their tiles by TMA. Two or
three warpgroups each own 64 rows of the job, and multiply. They share nothing but the rings in shared memory.
"""
