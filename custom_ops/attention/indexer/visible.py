"""How many entries a query sees. Queries are counted across the batch."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.tokens import clipped
from opweld.custom_ops.common.varlen import find_seq_idx


@triton.jit
def visible_to(
    token: tl.tensor,
    query_lengths: tl.tensor,
    key_lengths: tl.tensor,
    counts: tl.tensor,
    num_seqs: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    default_length: tl.tensor,
    ratio: tl.tensor,
    VARLEN: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence of one query or of many, and the number of entries that it sees.

    A sequence can have `capacity` entries, which stand for `default_length` tokens.
    """
    if VARLEN:
        seq = find_seq_idx(query_lengths - 1, num_seqs, token)  # These running totals have no leading 0.
        start = clipped(tl.load(query_lengths + seq - 1, seq > 0, 0))
        index, used = token - start, clipped(tl.load(query_lengths + seq)) - start
    else:
        seq, index, used = token // q_len, token % q_len, q_len
        if query_lengths is not None:
            used = tl.minimum(clipped(tl.load(query_lengths + seq)), q_len)
    if counts is not None:
        visible = clipped(tl.load(counts + token))
    else:
        length = tl.maximum(default_length, used) if key_lengths is None else clipped(tl.load(key_lengths + seq))
        visible = (tl.maximum(length - (used - index - 1), 0) if CAUSAL else length) // ratio
    return seq, tl.where((index >= 0) & (index < used), tl.minimum(visible, capacity), 0)


@triton.jit
def start_of(starts: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The first entry that a query sees."""
    return token * 0 if starts is None else clipped(tl.load(starts + token))
