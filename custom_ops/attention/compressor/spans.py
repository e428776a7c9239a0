"""Which of a call's tokens belong to a sequence, and where they stand in it.

`lengths` is the tuple of `cu_seqlens`, `seqused` and `start_pos`, each of which may be None. `extent` is the number of
tokens of each batched sequence, or of all sequences in a varlen call.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.tokens import clipped

_BLOCK_SEQS = tl.constexpr(128)


@triton.jit
def span_of(seq: tl.tensor, lengths: tl.tuple, extent: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence's first token, that token's position, and the position past its last."""
    if lengths[0] is None:
        first_token, used = seq * extent, seq * 0 + extent
    else:
        first_token = tl.minimum(clipped(tl.load(lengths[0] + seq)), extent)
        used = tl.maximum(tl.minimum(clipped(tl.load(lengths[0] + seq + 1)), extent) - first_token, 0)
    if lengths[1] is not None:
        used = tl.minimum(used, clipped(tl.load(lengths[1] + seq)))
    start = seq * 0 if lengths[2] is None else clipped(tl.load(lengths[2] + seq))
    return first_token, start, start + used


@triton.jit
def owner_of(
    row: tl.tensor, lengths: tl.tuple, num_seqs: tl.tensor, extent: tl.tensor, RATIO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence of an output row, and which of that sequence's rows it is."""
    if lengths[0] is None:
        seq, index = row // tl.cdiv(extent, RATIO), row % tl.cdiv(extent, RATIO)
    else:
        seq, index, total = 0, row, tl.cast(0, tl.int64)
        for first in range(0, num_seqs - 1, _BLOCK_SEQS):
            others = first + tl.arange(0, _BLOCK_SEQS)
            _, start, end = span_of(tl.minimum(others, num_seqs - 1), lengths, extent)
            counts = end // RATIO - start // RATIO
            is_earlier = (others < num_seqs - 1) & (total + tl.cumsum(counts.to(tl.int64)) <= row)
            seq += tl.sum(is_earlier.to(tl.int32))
            index -= tl.sum(tl.where(is_earlier, counts, 0))
            total += tl.sum(counts.to(tl.int64))
    return seq, index
