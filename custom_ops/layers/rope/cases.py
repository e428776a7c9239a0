"""Test and benchmark cases of rotary position embedding."""

from functools import partial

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
        "layout": draw.choice(*(layout for layout in LAYOUTS if layout != "axial" or channels % 4 == 0)),
        "rotary_dim": rotary_dim,
        "start": start,
    }


def _workload(device: torch.device) -> Arguments:
    q, k = (normal(device, 4, 8192, heads, 128).transpose(1, 2) for heads in (32, 8))
    return {"q": q, "k": k, "cos": normal(device, 1, 8192, 128), "sin": normal(device, 1, 8192, 128)}


def _tower_workload(device: torch.device) -> Arguments:
    q, k, _ = normal(device, 1, 8192, 3, 16, 72).transpose(1, 3).unbind(2)
    return {"q": q, "k": k, "cos": normal(device, 8192, 72).float(), "sin": normal(device, 8192, 72).float()}


def _sample_normed(draw: Draw) -> Arguments:
    arguments, across_heads = _sample(draw), draw.choice(False, True)
    length = arguments["q"].shape[2]
    prefix = draw.choice(None, length // 3, None, length)
    weight_dtype = draw.choice(draw.dtype, torch.float32)
    for name in ("q", "k"):
        if (x := arguments[name]) is None:
            arguments[f"{name}_weight"] = None
            continue
        parts = {name: x[:, :, prefix:]}
        if prefix is not None:
            parts[f"{name}_prefix"] = draw.lay_out(x[:, :, :prefix].clone())
        width = x.shape[1] * x.shape[3] if across_heads else x.shape[3]
        weights = {f"{part}_weight": draw.choice(draw.floats((width,), weight_dtype), None) for part in parts}
        arguments |= parts | weights
    settings = {"eps": draw.choice(1e-6, 1e-2), "weight_offset": draw.choice(0.0, 1.0), "across_heads": across_heads}
    return arguments | settings


def _normed_workload(
    device: torch.device,
    *,
    tokens: int,
    heads: tuple[int, int],
    layout: str,
    table: tuple[int, torch.dtype],
    across_heads: bool = False,
    prefix: int = 0,
) -> Arguments:
    """`table` is the tables' width and dtype."""
    arguments: Arguments = {name: normal(device, prefix + tokens, table[0]).to(table[1]) for name in ("cos", "sin")}
    for name, count in zip("qk", heads, strict=True):
        for part, length in {name: tokens, f"{name}_prefix": prefix}.items():
            if length:
                arguments[part] = normal(device, 1, length, count, 128).transpose(1, 2)
                arguments[f"{part}_weight"] = normal(device, count * 128 if across_heads else 128)
    return arguments | {"eps": 1e-6, "layout": layout, "across_heads": across_heads}


_interleaved = partial(_normed_workload, layout="interleaved")
_NORMED_WORKLOADS = {
    "flux": partial(_interleaved, tokens=4096, prefix=512, heads=(24, 24), table=(128, torch.float32)),
    "wan": partial(_interleaved, tokens=32760, heads=(12, 12), table=(64, torch.float32), across_heads=True),
    "qwen3": partial(_normed_workload, tokens=4096, heads=(32, 4), layout="half", table=(128, torch.bfloat16)),
}

CASES = (
    OpCase.of(ops.rope, _sample, {"4x8192": _workload, "qwen3-vl": _tower_workload}, differentiable=("q", "k")),
    OpCase.of(ops.qk_norm_rope, _sample_normed, _NORMED_WORKLOADS),
)
