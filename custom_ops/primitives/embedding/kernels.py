"""A gather of rows, and its gradient without atomics.

Scattering gradients with atomic adds would sum each row in a different order on every run. Instead the indices are
sorted stably, so that the uses of a row are a segment of `order`, and each row of the table sums its own. It is written
once, in its own dtype, and rows that nobody used need no separate zeroing.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.matrices import locate_tile
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit
def embedding_forward(
    out: tl.tensor,
    indices: tl.tuple,
    table: tl.tuple,
    sizes: tl.tuple,
    num_embeddings: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    _, offs_m, offs_n, mask = locate_tile(sizes, BLOCK_M, BLOCK_N)
    ids = tl.load(indices[0] + offs_m * indices[1], offs_m < sizes[0], -1)
    values = tl.load(address_2d(table, ids, offs_n), mask & (ids >= 0) & (ids < num_embeddings), 0)
    tl.store(out + offs_m * sizes[1] + offs_n, values, mask)


@triton.jit
def _add_segments(
    acc: tl.tensor,
    source: tl.tuple,
    order: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    offs_n: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    """Adds to each row of the tile the rows `order[begin:end]` of `source`, or without an order `begin:end`."""
    for step in range(tl.max(end - begin)):
        offs_k = begin + step
        offs_m = offs_k if order is None else tl.load(order + offs_k, offs_k < end, 0)
        acc += load_float(address_2d(source, offs_m, offs_n), (offs_k < end) & (offs_n < N))
    return acc


@triton.jit
def sum_blocks(
    block_sums: tl.tuple,
    grad: tl.tuple,
    keys: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sums the blocks of `order` that lie within one segment. No other block's sum is written or read."""
    _, offs_m, offs_n, mask = locate_tile(sizes, BLOCK_M, BLOCK_N)
    begin, row_mask = offs_m * BLOCK_K, offs_m < sizes[0]
    in_one_segment = tl.load(keys + begin, row_mask, 0) == tl.load(keys + begin + BLOCK_K - 1, row_mask, 1)
    end = tl.where(in_one_segment, begin + BLOCK_K, begin)
    acc = _add_segments(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), grad, order, begin, end, offs_n, sizes[1])
    tl.store(address_2d(block_sums, offs_m, offs_n), acc, mask & in_one_segment)


@triton.jit(do_not_specialize=["padding_idx"])
def sum_segments(
    grad_table: tl.tensor,
    block_sums: tl.tuple,
    grad: tl.tuple,
    starts: tl.tensor,
    order: tl.tensor,
    sizes: tl.tuple,
    padding_idx: tl.tensor,
    SCALE_BY_FREQ: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A row's segment is a head, any whole blocks, and a tail."""
    _, offs_m, offs_n, mask = locate_tile(sizes, BLOCK_M, BLOCK_N)
    row_mask = (offs_m < sizes[0]) & (offs_m != padding_idx)
    begin, end = tl.load(starts + offs_m, row_mask, 0), tl.load(starts + offs_m + 1, row_mask, 0)
    head_end = tl.minimum(tl.cdiv(begin, BLOCK_K) * BLOCK_K, end)
    tail_begin = tl.maximum(end // BLOCK_K * BLOCK_K, head_end)

    acc = _add_segments(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), grad, order, begin, head_end, offs_n, sizes[1])
    acc = _add_segments(acc, block_sums, None, head_end // BLOCK_K, tail_begin // BLOCK_K, offs_n, sizes[1])
    acc = _add_segments(acc, grad, order, tail_begin, end, offs_n, sizes[1])
    if SCALE_BY_FREQ:
        acc /= tl.maximum(end - begin, 1).to(tl.float32)
    tl.store(grad_table + offs_m * sizes[1] + offs_n, acc, mask)
