"""Which sequence a query token belongs to, and where it stands in it. Tokens are counted across the batch."""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx
from opweld.fake_impls import paging

MAX_POSITIONS = tl.constexpr(paging.MAX_POSITIONS)


@triton.jit
def locate_token(
    token: tl.tensor,
    cu_seqlens: tl.tensor,
    lengths: tl.tensor,
    num_seqs: tl.tensor,
    q_len: tl.tensor,
    default_length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence and the position of one token or of many. A token of no sequence has a negative position.

    Without `cu_seqlens` each sequence has `q_len` tokens here, and without `lengths` it has `default_length` in all.
    """
    if cu_seqlens is None:
        seq = tl.minimum(token // q_len, num_seqs - 1)
        start, end = seq * q_len, (seq + 1) * q_len
    else:
        seq = find_seq_idx(cu_seqlens, num_seqs, token)
        start, end = clipped(tl.load(cu_seqlens + seq)), clipped(tl.load(cu_seqlens + seq + 1))
    length = default_length if lengths is None else clipped(tl.load(lengths + seq))
    return seq, tl.where((start <= token) & (token < end), length - (end - token), -1)


@triton.jit
def clipped(count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(count, 0), MAX_POSITIONS).to(tl.int32)
