"""From each expert's row count to the row tiles of a grouped product, without the host ever seeing the counts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above
from opweld.fake_impls.checks import empty


class Schedule(NamedTuple):
    table: Tensor
    """The number of tiles, then each one's expert, first row, and the end of its expert's rows."""
    most_tiles: int
    rows_per_tile: int


@triton.jit
def expert_bounds(
    sizes: tl.tensor, row_count: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where every expert's rows begin and end. Entry EXPERTS holds the rows left over, and no size can overrun."""
    experts = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(sizes + experts, experts < EXPERTS, row_count).to(tl.int64)
    counts = tl.minimum(tl.maximum(counts, 0), row_count)
    ends = tl.cumsum(counts, 0)
    return tl.minimum(ends - counts, row_count).to(tl.int32), tl.minimum(ends, row_count).to(tl.int32)


@triton.jit
def pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def read_tile(table: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(table + 3 * tile + 1), tl.load(table + 3 * tile + 2), tl.load(table + 3 * tile + 3)


@triton.jit(do_not_specialize=["row_count", "rows_per_tile"])
def _write_table(
    table: tl.tensor,
    sizes: tl.tensor,
    row_count: tl.tensor,
    rows_per_tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    begins, ends = expert_bounds(sizes, row_count, EXPERTS, PADDED_EXPERTS)
    tiles = (ends - begins + rows_per_tile - 1) // rows_per_tile
    earlier = tl.sum(tl.where(tl.arange(0, PADDED_EXPERTS) < expert, tiles, 0))
    begin, end, count = pick(begins, expert), pick(ends, expert), pick(tiles, expert)
    for first in range(0, count, 32):
        own = first + tl.arange(0, 32)
        entries = table + 3 * (earlier + own)
        tl.store(entries + 1, expert, own < count)
        tl.store(entries + 2, begin + own * rows_per_tile, own < count)
        tl.store(entries + 3, end, own < count)
    if expert == tl.num_programs(0) - 1:
        tl.store(table, earlier + count)


def expert_counts(sizes: Tensor) -> dict[str, int]:
    """The constants that `expert_bounds` takes."""
    return {"EXPERTS": sizes.shape[0], "PADDED_EXPERTS": power_of_two_above(sizes.shape[0] + 1)}


def schedule_tiles(sizes: Tensor, row_count: int, rows_per_tile: int, cover_leftovers: bool) -> Schedule:
    """With `cover_leftovers`, the rows of no expert get tiles too, in which a product writes zeros."""
    groups = sizes.shape[0] + cover_leftovers
    most_tiles = min(ceil_div(row_count, rows_per_tile) + groups - 1, row_count)
    table = empty(sizes, (1 + 3 * most_tiles,), torch.int32)
    launch(
        _write_table,
        groups,
        sizes.device,
        table=table,
        sizes=sizes.contiguous(),
        row_count=row_count,
        rows_per_tile=rows_per_tile,
        num_warps=1 if groups <= 512 else 4,
        **expert_counts(sizes),
    )
    return Schedule(table, most_tiles, rows_per_tile)
