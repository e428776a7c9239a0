"""Sequences packed end to end, whose lengths only the device knows.

The tokens are cut into segments: what comes before the first sequence, each sequence, and what comes after the last.
The two outer ones see nothing, so every token is written. `bounds` has a row of `segments + 1` for the queries and one
for the keys, and is None for a dense batch.

Segment s starts at tile `bound // TILE + s`. That leaves room for its last, partial tile whatever the lengths are, so
the grid follows from the shapes alone, and at most one program of each segment and head has nothing to do.

Kernels address a packed tensor as a dense one whose batch stride is one token: its origin is a sequence's first token,
where a dense tensor's is its index in the batch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from opweld.custom_ops.runtime.launch import strided
from opweld.custom_ops.runtime.tiles import TMA_ALIGNMENT, load_tile

OUTER_SEGMENTS = 2


def strided_by_token(tensor: Tensor) -> tuple[Any, ...] | None:
    """A packed [1, heads, tokens, D] tensor as a kernel argument."""
    argument = strided(tensor)
    return argument and (tensor, argument[3], *argument[2:])


def has_ragged_descriptor(tensor: Tensor) -> bool:
    """Beyond `tma_can_read`: a ragged descriptor keeps the strides of dimensions of size 1."""
    return all(stride and stride * tensor.element_size() % TMA_ALIGNMENT == 0 for stride in tensor.stride()[1:3])


def packed_source(tensor: Tensor, rows: int, columns: int, tma: bool) -> Any:
    """`tile_source` for `load_rows` of a packed tensor."""
    return create_ragged_descriptor(tensor[0], [1, rows, columns], ragged_dim=1) if tma else strided_by_token(tensor)


@triton.jit
def load_rows(
    source: tl.tuple,
    origin: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    column: tl.tensor = 0,
) -> tl.tensor:
    """A tile of one sequence, with zeros past its end. A weight of 0 would not hide a NaN in the next one."""
    if isinstance(source, tl.tensor_descriptor) and len(source.block_shape) == 5:
        wrap, end, row = to_ragged_indices(origin, length, first)
        tile = source.load([wrap, end, head, row, column]).reshape(ROWS, PADDED)
    else:
        tile = load_tile(source, origin, head, first, column, length, WIDTH, ROWS, PADDED)
    return tile


@triton.jit(do_not_specialize=["q_len", "k_len", "segments"])
def find_bounds(
    bounds: tl.tensor,
    cu_seqlens_q: tl.tuple,
    cu_seqlens_k: tl.tuple,
    q_len: tl.tensor,
    k_len: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Whatever the running totals hold, the segments come out in order, and cover each token once."""
    if tl.program_id(0) == 0:
        _store_bounds(bounds, cu_seqlens_q, q_len, segments, BLOCK)
    else:
        _store_bounds(bounds + segments + 1, cu_seqlens_k, k_len, segments, BLOCK)


@triton.jit
def _store_bounds(
    row: tl.tensor, totals: tl.tuple, tokens: tl.tensor, segments: tl.tensor, BLOCK: tl.constexpr
) -> None:
    reached = tl.zeros((), tl.int32)
    for first in range(0, segments + 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        given = tl.load(totals[0] + (index - 1).to(tl.int64) * totals[1], (index > 0) & (index < segments), 0)
        clipped = tl.where(index < segments, tl.minimum(tl.maximum(given, reached), tokens), tokens).to(tl.int32)
        tl.store(row + index, tl.associative_scan(clipped, 0, _larger), index <= segments)
        reached = tl.max(clipped)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def count_tiles(length: tl.tensor, segments: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Of one head."""
    return tl.cdiv(length, TILE) if segments is None else length // TILE + segments


@triton.jit
def padded_start(bound: tl.tensor, segment: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Where a segment starts once each is padded to its tiles."""
    return (bound // TILE + segment) * TILE


@triton.jit
def enter_sequence(
    bounds: tl.tensor,
    segments: tl.tensor,
    position: tl.tensor,
    extent: tl.tuple,
    TILE: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """From a padded position to its sequence, its position there, the origins of q and k, and the sequence's extent.

    The band of the `extent` given is about the main diagonal. The outer segments are sequences -1 and `segments - 2`.
    """
    own_bounds = bounds + segments + 1 if OWNS_KEYS else bounds
    segment, beyond = tl.cast(0, tl.int32), segments
    while beyond - segment > 1:
        middle = (segment + beyond) // 2
        started = padded_start(tl.load(own_bounds + middle), middle, TILE) <= position
        segment, beyond = tl.where(started, middle, segment), tl.where(started, beyond, middle)

    q_origin, q_len = _span(bounds + segment)
    k_origin, k_len = _span(bounds + segments + 1 + segment)
    is_sequence = (segment > 0) & (segment < segments - 1)
    if OWNS_KEYS:
        q_len = tl.where(is_sequence, q_len, 0)
    else:
        k_len = tl.where(is_sequence, k_len, 0)
    diagonal = k_len - q_len if BOTTOM_RIGHT else 0
    lowest, highest = tl.maximum(diagonal + extent[2], -q_len), tl.minimum(diagonal + extent[3], k_len)
    first = position - padded_start(k_origin if OWNS_KEYS else q_origin, segment, TILE)
    return segment - 1, first, q_origin, k_origin, (q_len, k_len, lowest, highest)


@triton.jit
def _span(bound: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(bound)
    return start, tl.load(bound + 1) - start
