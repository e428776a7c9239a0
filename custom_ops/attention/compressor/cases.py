"""Test and benchmark cases of the compressor."""

from dataclasses import replace
from functools import partial

import torch

from opweld.custom_ops.attention.compressor import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.compressor import entry_rows


def _sample(draw: Draw) -> Arguments:
    ratio, coff, size, rotary = draw.choice((4, 2, 16, 8), (20, 1, 12, 4), (3, 2, 6, 6), (1, 1, 8, 0))
    batch, tokens, width = draw.choice(2, 1), draw.choice(ratio + 2, 1, 0), coff * size
    bounds = draw.choice(None, draw.lay_out(torch.tensor([0, *[tokens // 3] * (batch - 1), tokens])))
    x = draw.floats((batch, tokens, 16) if bounds is None else (tokens, 16))
    rows = entry_rows(x, bounds, ratio)
    arguments: Arguments = {
        "x": x,
        **{name: draw.floats((width, 16), scale=0.25) for name in ("wkv", "wgate")},
        "state_cache": None,
        "ape": draw.floats((ratio, width), torch.float32),
        "norm_weight": draw.floats((size,)),
        **{name: draw.floats((*rows, rotary), torch.float32) for name in ("rope_sin", "rope_cos")},
        "cu_seqlens": bounds,
        "seqused": draw.choice(None, draw.integers((batch,), 0, tokens + 1)),
        "rope_head_dim": rotary,
        "cmp_ratio": ratio,
        "coff": coff,
    }
    if state := draw.choice("paged", "ring", None):
        pages = (3 * batch, ratio) if state == "paged" else (batch, coff * ratio)
        arguments["state_cache"] = draw.floats((*pages, 2 * width), torch.float32)
        arguments["start_pos"] = draw.integers((batch,), 0, 5 * ratio)
        if state == "paged":
            arguments["state_block_table"] = draw.lay_out(torch.arange(3 * batch).flip(0).view(batch, 3))
    return arguments


def _workload(batch: int, tokens: int, ratio: int, coff: int, size: int, device: torch.device) -> Arguments:
    x, width = normal(device, batch, tokens, 4096), coff * size
    angles = torch.randn(*entry_rows(x, None, ratio), 32, device=device).repeat_interleave(2, -1)
    return {
        "x": x,
        **{name: normal(device, width, 4096, scale=1 / 64) for name in ("wkv", "wgate")},
        "state_cache": torch.randn(batch, coff * ratio, 2 * width, device=device),
        "ape": torch.randn(ratio, width, device=device),
        "norm_weight": torch.ones(size, device=device),
        "rope_sin": angles.sin(),
        "rope_cos": angles.cos(),
        "start_pos": torch.arange(batch, dtype=torch.int32, device=device),
        "cmp_ratio": ratio,
        "coff": coff,
    }


def _cost(arguments: Arguments) -> Cost:
    x, wkv = arguments["x"], arguments["wkv"]
    entries = x.nbytes // x.shape[-1] // arguments["cmp_ratio"] * len(arguments["norm_weight"])
    return Cost(bytes_of(x, wkv, wkv) + entries, 4 * x.numel() * len(wkv))


_WORKLOADS = {
    "prefill-8192-r4": partial(_workload, 1, 8192, 4, 2, 512),
    "prefill-8192-r128": partial(_workload, 1, 8192, 128, 1, 512),
    "decode-128-r4": partial(_workload, 128, 1, 4, 2, 512),
}

CASES = (replace(OpCase.of(ops.compressor_forward, _sample, _WORKLOADS, measure=_cost), op=ops.compressor),)
