"""Calls for the offline compilation, by family: (op, its arguments, whether backward is compiled too)."""

import torch


def blank(*shape, dtype=torch.bfloat16):
    """Never written or read, so its pages are never mapped."""
    return torch.empty(shape, dtype=dtype)
