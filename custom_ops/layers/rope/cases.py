"""Test and benchmark cases of rotary position embedding."""

import torch

from opweld.custom_ops.layers.rope import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.fake_impls.rope import LAYOUTS


def _sample(draw: Draw) -> Arguments:
    batch, length = draw.choice(2, 1, 3, 0), draw.choice(5, 1, 70, 0)
    head_size, rotary_dim, start = draw.choice((64, None, 0), (2, None, 0), (80, 20, 0), (48, 16, 32), (13, 6, 3))
    channels = rotary_dim or head_size
    table = (*draw.choice((batch,), (1,), ()), length, draw.choice(channels, channels // 2))
    table_dtype = draw.choice(draw.dtype, torch.float32)
    return {
        "q": draw.floats((batch, draw.choice(4, 1, 3, 16), length, head_size)),
        "k": draw.choice(draw.floats((batch, draw.choice(2, 1, 8), length, head_size)), None),
        "cos": draw.floats(table, table_dtype),
        "sin": draw.floats(table, table_dtype),
        "layout": draw.choice(*LAYOUTS),
        "rotary_dim": rotary_dim,
        "start": start,
    }


def _workload(device: torch.device) -> Arguments:
    q, k = (normal(device, 4, 8192, heads, 128).transpose(1, 2) for heads in (32, 8))
    return {"q": q, "k": k, "cos": normal(device, 1, 8192, 128), "sin": normal(device, 1, 8192, 128)}


CASES = (OpCase.of(ops.rope, _sample, {"4x8192": _workload}, differentiable=("q", "k")),)
