"""Which sequence a query token belongs to, and where it stands in it. Tokens are counted across the batch."""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx
from opweld.fake_impls import paging

MOST_POSITIONS = tl.constexpr(paging.MOST_POSITIONS)


@triton.jit
def place_of(
    token: tl.tensor,
    cu_seqlens: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    q_len: tl.tensor,
    whole: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence and the position of one token or of many. A token of no sequence has a negative position.

    Without `cu_seqlens` each sequence has `q_len` tokens here, and without `lengths` it has `whole` in all.
    """
    if cu_seqlens is None:
        sequence = tl.minimum(token // q_len, sequences - 1)
        start, end = sequence * q_len, (sequence + 1) * q_len
    else:
        sequence = find_seq_idx(cu_seqlens, sequences, token)
        start, end = clipped(tl.load(cu_seqlens + sequence)), clipped(tl.load(cu_seqlens + sequence + 1))
    length = whole if lengths is None else clipped(tl.load(lengths + sequence))
    return sequence, tl.where((start <= token) & (token < end), length - (end - token), -1)


@triton.jit
def clipped(count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(count, 0), MOST_POSITIONS).to(tl.int32)
