"""Variable-length sequences laid end to end, whose lengths only the device knows.

The tokens are cut into segments: what comes before the first sequence, each sequence, and what comes after the last.
The two outer ones see nothing, so every token is written. `bounds` has a row of `segments + 1` for the queries and one
for the keys, and is None for a dense batch.

Segment s starts at block `bound // BLOCK + s`. That leaves room for its last, partial block whatever the lengths are,
so the grid follows from the shapes alone, and at most one program of each segment and head has nothing to do.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx

OUTER_SEGMENTS = 2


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
def count_tiles(length: tl.tensor, segments: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of one head."""
    return tl.cdiv(length, BLOCK) if segments is None else length // BLOCK + segments


@triton.jit
def padded_start(bound: tl.tensor, segment: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Where a segment starts once each is padded to whole blocks."""
    return (bound // BLOCK + segment) * BLOCK


@triton.jit
def seqlen_info(
    bounds: tl.tensor,
    segments: tl.tensor,
    position: tl.tensor,
    extent: tl.tuple,
    BLOCK: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """From a padded position to its sequence, its position there, the origins of q and k, and the sequence's extent.

    The window of the `extent` given is about the main diagonal. The outer segments are sequences -1 and `segments - 2`.
    """
    own_bounds = bounds + segments + 1 if OWNS_KEYS else bounds
    segment = find_seq_idx(own_bounds, segments, position // BLOCK, BLOCK)

    q_origin, q_len = _span(bounds + segment)
    k_origin, k_len = _span(bounds + segments + 1 + segment)
    is_sequence = (segment > 0) & (segment < segments - 1)
    if OWNS_KEYS:
        q_len = tl.where(is_sequence, q_len, 0)
    else:
        k_len = tl.where(is_sequence, k_len, 0)
    diagonal = k_len - q_len if BOTTOM_RIGHT else 0
    min_diag, max_diag = tl.maximum(diagonal + extent[2], -q_len), tl.minimum(diagonal + extent[3], k_len)
    start = position - padded_start(k_origin if OWNS_KEYS else q_origin, segment, BLOCK)
    return segment - 1, start, q_origin, k_origin, (q_len, k_len, min_diag, max_diag)


@triton.jit
def _span(bound: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(bound)
    return start, tl.load(bound + 1) - start
