"""Tiles of the quantised products."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.quantized.source import Format
from opweld.custom_ops.runtime.card import Card
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above


@dataclass(frozen=True)
class Tiles:
    rows: int
    outputs: int
    """Of the weights. A gated product has half as many results."""
    slices: int
    depth: int
    """Of one slice."""
    warps: int
    stages: int
    splits: int = 1
    prefetched_tiles: int = 0
    tma: bool = False
    parts: int = 1
    """Products in a step of the loop. Each is decoded while the tensor cores work on the one before."""


def linear_tiles(card: Card, dtype: torch.dtype, format: Format, rows: int, outputs: int, gated: bool) -> Tiles:
    if dtype == torch.float32:
        return Tiles(16, 64, 1, 32, 4, 2)
    if rows <= 16 and outputs < 8000 and not gated:
        return Tiles(power_of_two_above(rows, least=8), 32, 8, 128, 8, 3, prefetched_tiles=64)
    if rows <= 16:
        return Tiles(power_of_two_above(rows, least=8), 64, 4, 128 * format.in_word // 4, 4, 3, prefetched_tiles=64)
    return Tiles(
        min(power_of_two_above(rows), 128),
        128,
        1,
        64,
        4,
        3,
        tma=card.has_tma,
        splits=2 if format.inputs % 256 == 0 and rows < 64 else 1,
    )


def expert_tiles(
    card: Card, dtype: torch.dtype, format: Format, pairs: int, experts: int, outputs: int, gated: bool
) -> Tiles:
    if dtype == torch.float32:
        return Tiles(16, 64, 1, 32, 4, 2)
    load = ceil_div(pairs, experts)
    if load <= 8:
        return Tiles(8 if load <= 4 else 16, 64, 4, 64, 4, 3)
    return Tiles(min(power_of_two_above(load, least=32), 128), 128, 1, 64, 4, 3)
