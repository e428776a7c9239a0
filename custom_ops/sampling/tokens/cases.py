"""Test and benchmark cases of drawing tokens and of filtering logits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.custom_ops.sampling.tokens import ops

_QWEN3_VOCABULARY = 151_936
_SHAPES = ((3, 40), (2, 700), (1, 4500), (4, 129), (2, 1), (0, 8))
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "temperature": (0.7, 1.0, 1.6),
    "top_k": (0, 0, 1, 3, 30, 5000),
    "top_p": (1.0, 0.93, 0.57, 0.0),
    "min_p": (0.0, 0.0, 0.03),
}
_NO_PENALTIES = dict.fromkeys(("counts", "slots", "penalties"))


def _logits(draw: Draw) -> Tensor:
    """In a peaked row the blocks' maxima bound the cut, and in a flat one they do not."""
    return draw.floats(draw.choice(*_SHAPES), scale=draw.choice(4.0, 1.0))


def _sample(draw: Draw) -> Arguments:
    logits = _logits(draw)
    batch, vocabulary = logits.shape

    def each_row(*options: Any, dtype: torch.dtype | None = None) -> Tensor:
        table = torch.tensor(options, dtype=dtype).to(logits.device, non_blocking=True)
        return draw.lay_out(table[draw.integers((batch,), 0, len(options) - 1)])

    arguments: Arguments = {"logits": logits, "temperature": each_row(0.0, *_OPTIONS["temperature"])}
    for name in ("top_k", "top_p", "min_p"):
        setting = each_row(*_OPTIONS[name])
        arguments[name] = draw.choice(setting, setting, None)
    arguments |= {"seeds": each_row(0, 7, -5, 3 << 40), "offsets": draw.integers((batch,), 0, 10_000), **_NO_PENALTIES}
    if draw.choice(True, False):
        arguments |= {
            "counts": draw.lay_out(draw.integers((3, vocabulary), -5, 5).clamp(min=0).int()),
            "slots": draw.lay_out(torch.tensor([2, -1, 0, 3][:batch], dtype=draw.choice(torch.int32, torch.int64))),
            "penalties": each_row((1.13, 0.0, 0.0), (1.0, 0.31, 0.17), (0.87, -0.11, 0.43)),
        }
    return arguments


def _sample_warping(draw: Draw) -> Arguments:
    logits = _logits(draw)
    batch, vocabulary = logits.shape
    arguments = {"logits": logits} | {name: draw.choice(*options) for name, options in _OPTIONS.items()}
    if draw.choice(True, False):
        arguments |= {"repetition_penalty": 1.13, "seen": draw.integers((batch, draw.choice(9, 0)), -1, vocabulary)}
        arguments["first_seen"] = draw.choice(draw.integers((batch,), 0, 4), None)
    return arguments | draw.choice({}, {"times": draw.lay_out(draw.integers(logits.shape, 1, 999) / 200)})


def _workload(batch: int, device: torch.device, scale: float = 4.0, penalizes: bool = False, **given: Any) -> Arguments:
    rows = torch.arange(batch, device=device)
    arguments: Arguments = {"logits": normal(device, batch, _QWEN3_VOCABULARY, scale=scale)}
    arguments |= {
        name: torch.full((batch,), given[name], device=device) if name in given else None for name in _OPTIONS
    }
    arguments |= {"seeds": rows, "offsets": rows, **_NO_PENALTIES}
    if penalizes:
        counts = (torch.rand(batch, _QWEN3_VOCABULARY, device=device) < 0.005).int()
        penalties = torch.tensor([1.1, 0, 0], device=device).repeat(batch, 1)
        arguments |= {"counts": counts, "slots": rows, "penalties": penalties}
    return arguments


def _warping_workload(batch: int, device: torch.device) -> Arguments:
    seen = torch.randint(_QWEN3_VOCABULARY, (batch, 1024), device=device)
    logits = normal(device, batch, _QWEN3_VOCABULARY, scale=4.0).float()
    settings = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    return {"logits": logits, **settings, "seen": seen, "times": torch.empty_like(logits).exponential_()}


_SETTINGS: dict[str, Arguments] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.7},
    "top-k-top-p-penalty": {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "penalizes": True},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p-flat": {"temperature": 1.0, "top_p": 0.9, "scale": 1.0},
}
_WORKLOADS = {
    f"{name}-b{batch}": partial(_workload, batch, **settings)
    for name, settings in _SETTINGS.items()
    for batch in (1, 256)
}
CASES = (
    OpCase.of(ops.sample_tokens, _sample, _WORKLOADS),
    OpCase.of(ops.warp_logits, _sample_warping, {f"b{batch}": partial(_warping_workload, batch) for batch in (1, 64)}),
)
