"""Tiles of the adapters' kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.custom_ops.runtime.precision import dot_precision

FEW_ROWS = 32
MOST_ONE_PASS_BYTES = 64
"""Of a row of `low`. Above it, making two products in one pass costs more than a second pass."""
SUM_ROWS, SUM_COLUMNS = 32, 16
TERMS = 3
"""Of a product of two float32 values, each the sum of two of bfloat16. That of the two remainders is left out."""
JOINED_RANK_STEP = 64
"""The GEMM's step of K."""


@dataclass(frozen=True)
class Pass:
    """A program owns `block_own` lines of an activation, and walks along them."""

    ranks: tuple[int, ...]
    padded_rank: int
    owns_rows: bool
    arithmetic: str
    """Factors are rounded to 16 bits ("plain") or "split" in three. Any other is a precision of float32."""
    block_own: int
    block_walk: int
    block_rank: int
    num_warps: int
    num_stages: int


class UpdateTiles(NamedTuple):
    block_m: int
    block_n: int
    block_rank: int


def arithmetic_for(activation: torch.dtype, low: torch.dtype) -> str:
    """bfloat16 has float32's range, so three of its terms hold a float32 factor exactly."""
    if low != torch.float32:
        return "plain"
    return "split" if activation == torch.bfloat16 else dot_precision(low)


def pass_tiles(
    gpu: DeviceInfo, ranks: tuple[int, ...], padded_rank: int, M: int, owns_rows: bool, arithmetic: str, is_double: bool
) -> Pass:
    """A pass that `is_double` also makes the product across its lines, which wide blocks leave fewer parts of."""
    block_rank = min(power_of_two_above(padded_rank), 128 if len(ranks) == 1 and arithmetic == "plain" else 32)
    if arithmetic not in ("plain", "split"):
        tiles = 64, 32, min(block_rank, 32), 4, 2
    elif owns_rows and M <= FEW_ROWS:
        tiles = 16, 128, 16, 4, 2
    elif is_double and gpu.is_hopper:
        tiles = 256, 64, block_rank, 8, 4
    elif gpu.is_hopper and block_rank == 16:
        tiles = 128, 64, 16, 8, 4
    else:
        tiles = 128, 64 if gpu.is_hopper else 32, block_rank, 8 if block_rank * len(ranks) > 64 else 4, 3
    return Pass(ranks, padded_rank, owns_rows, arithmetic, *tiles)


def splits_of(gpu: DeviceInfo, tiles: Pass, M: int, N: int) -> int:
    """As many as fill the GPU. Those of the rows do not depend on their number, so that no length compiles anew."""
    blocks = ceil_div(M if tiles.owns_rows else N, tiles.block_own) * ceil_div(tiles.padded_rank, tiles.block_rank)
    resident = gpu.num_sms * (1 if tiles.block_own == 256 else 2)
    splits = max(min(resident // max(blocks, 1), 32), 1)
    return min(splits, ceil_div(N, tiles.block_walk)) if tiles.owns_rows else splits


def update_tiles(M: int, padded_rank: int, is_gated: bool) -> UpdateTiles:
    """A gate's arithmetic takes the registers of half the tile."""
    block_m, block_n = (16, 128) if M <= FEW_ROWS else (32, 64) if is_gated else (64, 128)
    return UpdateTiles(block_m, block_n, 16 if padded_rank % 32 else 32)
