"""Sequences of variable length, laid end to end."""

import triton
import triton.language as tl


@triton.jit
def find_seq_idx(
    cu_seqlens: tl.tensor,
    num_seqs: tl.tensor,
    index: tl.tensor,
    BLOCK: tl.constexpr = None,
    num_tokens: tl.tensor = None,
) -> tl.tensor:
    """The last sequence that starts at or before a token, or before each of many. `cu_seqlens[0]` is never read.

    With BLOCK, `index` counts blocks of tokens, and sequence s starts at block `cu_seqlens[s] // BLOCK + s`. That
    leaves room for its partial block, whatever the lengths are. With `num_tokens`, starts are clamped to the tokens.

    The number of steps depends on `num_seqs` alone, so that a whole tensor of indices searches together.
    """
    seq_idx, candidates = index * 0, num_seqs
    while candidates > 1:
        middle = seq_idx + candidates // 2
        start = tl.load(cu_seqlens + middle)
        if num_tokens is not None:
            start = tl.minimum(tl.maximum(start, 0), num_tokens).to(tl.int32)
        if BLOCK is not None:
            start = start // BLOCK + middle
        seq_idx = tl.where(start <= index, middle, seq_idx)
        candidates -= candidates // 2
    return seq_idx
