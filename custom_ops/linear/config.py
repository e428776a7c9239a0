"""Tiles of the linear kernel."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.runtime.card import Card
from opweld.custom_ops.runtime.launch import power_of_two_above

MOST_ROWS = 32


@dataclass(frozen=True)
class Tiles:
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    prefetched_bytes: int = 4096
    """Of each of a program's rows of weights."""
    prefetch_step_bytes: int = 64


def tiles_of(card: Card, dtype: torch.dtype, rows: int, inputs: int, outputs: int, gated: bool) -> Tiles:
    """`outputs` counts those of all the layers in the launch, and a gate and its up layer once."""
    if rows == 1:
        depth = min(power_of_two_above(inputs, least=256), 2048)
        if inputs <= 2048:
            # A program reads its rows in one step, so only many small programs keep loads in flight.
            return Tiles(1, 2, depth, max(depth // 512, 1))
        return Tiles(1, 4 if gated else 8, depth, depth // 256)
    tile_rows = min(power_of_two_above(rows, least=8), MOST_ROWS)
    if dtype == torch.float32:
        return Tiles(tile_rows, 16, 64, 4, 2)
    wide = outputs >= 48 * card.multiprocessors
    if not card.is_hopper:
        return Tiles(tile_rows, 32 if wide else 16, 256, 4, 2)
    return Tiles(tile_rows, 32, 256, 4, 4 if tile_rows == 8 else 3) if wide else Tiles(tile_rows, 16, 512, 4, 3)
