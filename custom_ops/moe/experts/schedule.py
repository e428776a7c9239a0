"""From each expert's row count to the row tiles of a grouped GEMM, without the host ever seeing the counts."""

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
    max_tiles: int
    block_m: int


@triton.jit
def expert_bounds(
    sizes: tl.tensor, M: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where every expert's rows begin and end. Entry EXPERTS holds the rows left over, and no size can overrun."""
    experts = tl.arange(0, PADDED_EXPERTS)
    counts = tl.load(sizes + experts, experts < EXPERTS, M).to(tl.int64)
    counts = tl.minimum(tl.maximum(counts, 0), M)
    ends = tl.cumsum(counts, 0)
    return tl.minimum(ends - counts, M).to(tl.int32), tl.minimum(ends, M).to(tl.int32)


@triton.jit
def pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def read_tile(table: tl.tensor, pid_m: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(table + 3 * pid_m + 1), tl.load(table + 3 * pid_m + 2), tl.load(table + 3 * pid_m + 3)


@triton.jit(do_not_specialize=["M", "block_m"])
def _write_table(
    table: tl.tensor,
    sizes: tl.tensor,
    M: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    begins, ends = expert_bounds(sizes, M, EXPERTS, PADDED_EXPERTS)
    tiles = (ends - begins + block_m - 1) // block_m
    earlier = tl.sum(tl.where(tl.arange(0, PADDED_EXPERTS) < expert, tiles, 0))
    begin, end, count = pick(begins, expert), pick(ends, expert), pick(tiles, expert)
    for first in range(0, count, 32):
        own = first + tl.arange(0, 32)
        entries = table + 3 * (earlier + own)
        tl.store(entries + 1, expert, own < count)
        tl.store(entries + 2, begin + own * block_m, own < count)
        tl.store(entries + 3, end, own < count)
    if expert == tl.num_programs(0) - 1:
        tl.store(table, earlier + count)


@triton.jit(do_not_specialize=["M"])
def _write_bounds(
    bounds: tl.tensor, sizes: tl.tensor, M: tl.tensor, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr
) -> None:
    experts = tl.arange(0, PADDED_EXPERTS)
    tl.store(bounds + experts, expert_bounds(sizes, M, EXPERTS, PADDED_EXPERTS)[0], experts <= EXPERTS)


def list_bounds(sizes: Tensor, M: int) -> Tensor:
    """Each expert's first row, and the end of the last one's."""
    bounds = empty(sizes, (sizes.shape[0] + 1,), torch.int32)
    launch(_write_bounds, 1, sizes.device, bounds=bounds, sizes=sizes.contiguous(), M=M, **expert_counts(sizes))
    return bounds


def expert_counts(sizes: Tensor) -> dict[str, int]:
    """The constants that `expert_bounds` takes."""
    return {"EXPERTS": sizes.shape[0], "PADDED_EXPERTS": power_of_two_above(sizes.shape[0] + 1)}


def schedule_tiles(sizes: Tensor, M: int, block_m: int, cover_leftovers: bool) -> Schedule:
    """With `cover_leftovers`, the rows of no expert get tiles too, in which a product writes zeros."""
    groups = sizes.shape[0] + cover_leftovers
    max_tiles = min(ceil_div(M, block_m) + groups - 1, M)
    table = empty(sizes, (1 + 3 * max_tiles,), torch.int32)
    launch(
        _write_table,
        groups,
        sizes.device,
        table=table,
        sizes=sizes.contiguous(),
        M=M,
        block_m=block_m,
        num_warps=1 if groups <= 512 else 4,
        **expert_counts(sizes),
    )
    return Schedule(table, max_tiles, block_m)
