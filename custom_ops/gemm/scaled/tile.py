"""What both scaled GEMMs do before and after a tile's products. T is a `config.Tiling`.

A layer's scales and its bias are strided tensors, whose first dimension is the expert.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.gemm.dense.epilogue import apply_gate
from opweld.fake_impls.quantize import SCALE_BLOCK

BLOCK_K = tl.constexpr(SCALE_BLOCK)
"""Hopper keeps FP8 sums in about 14 bits, so after so many inputs they are promoted to float32."""


class Tile(NamedTuple):
    layer: tl.tensor
    expert: tl.tensor
    """The number of experts, for the rows of none."""
    start_m: tl.tensor
    end_m: tl.tensor
    pid_n: tl.tensor
    """Within its layer."""
    first_k: tl.tensor
    end_k: tl.tensor
    """In steps."""


@triton.jit
def count_row_tiles(table: tl.tensor, M: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.cdiv(M, T.block_m) if table is None else tl.load(table)


@triton.jit
def locate(
    tile_id: tl.tensor,
    num_pid_m: tl.tensor,
    num_pid_n: tl.tensor,
    table: tl.tensor,
    k_bounds: tl.tensor,
    M: tl.tensor,
    widths: tl.tuple,
    k_tiles: tl.tensor,
    T: tl.constexpr,
) -> Tile:
    """The layers' tiles stand side by side.

    A `table` lists the experts' tiles of rows. With `k_bounds` they have parts of K instead, as in their weights'
    gradient, and each has a result of its own.
    """
    layer, expert, first_k, end_k, end_m = tile_id * 0, tile_id * 0, tile_id * 0, k_tiles, M
    if k_bounds is not None:
        expert, tile_id = tile_id // (num_pid_m * num_pid_n), tile_id % (num_pid_m * num_pid_n)
        first_k, end_k = tl.load(k_bounds + expert), tl.load(k_bounds + expert + 1)
    pid_m, pid_n = grouped_tile(tile_id, num_pid_m, num_pid_n, T.group_m)
    for LAYER in tl.static_range(1, tl.constexpr(T.layers)):
        count = tl.cdiv(widths[LAYER - 1], T.block_n)
        is_later = (layer == LAYER - 1) & (pid_n >= count)
        layer, pid_n = layer + is_later.to(tl.int32), pid_n - tl.where(is_later, count, 0)
    if table is None:
        # TMA takes over twice as long for a row that is out of bounds, so the last tile overlaps the one before it.
        start_m = tl.minimum(pid_m * T.block_m, tl.maximum(M - T.block_m, 0))
    else:
        entry = table + 3 * pid_m
        expert, start_m, end_m = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    return Tile(layer, expert, start_m, end_m, pid_n, first_k, end_k)


@triton.jit
def of_layer(values: tl.tuple, layer: tl.tensor) -> tl.tensor:
    value = values[0]
    for LAYER in tl.static_range(1, len(values)):
        value = tl.where(layer == LAYER, values[LAYER], value)
    return value


@triton.jit
def store_result(
    result: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    rows: tl.tensor,
    mask_m: tl.tensor,
    offs_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """`result` has been activated and rounded. `addend` is its residual, or None."""
    if gate is not None or addend is not None:
        result = apply_gate(result.to(tl.float32), gate, rows_per_gate, rows, offs_n, M, N)
    if addend is not None:
        result += addend.to(tl.float32)
    tl.store(out + rows.to(tl.int64) * N + offs_n, result, mask_m & (offs_n < N))
