"""Calls for the offline compilation, by family: (op, its arguments, whether backward is compiled too).

There is one for each rule in a family's config.py, with the options that take the most shared memory.
"""

import torch


def blank(*shape, dtype=torch.bfloat16):
    """Never written or read, so its pages are never mapped."""
    return torch.empty(shape, dtype=dtype)
