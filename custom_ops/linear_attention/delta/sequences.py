"""Where a sequence's tokens and chunks lie. Sequences are the rows of a batch, or varlen: end to end in one row.

What the kernels keep about a chunk is indexed by i_c. Varlen sequence n begins at `boh = bos // BLOCK_T + n`, which
leaves room for its ragged end and needs no table of chunks.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx


@triton.jit
def sequence_bounds(
    i_n: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's row of the batch, its first token, the token past its last, and its first chunk."""
    if cu_seqlens is None:
        i_b, bos, eos, boh = i_n, 0, T, i_n * tl.cdiv(T, BLOCK_T)
    else:
        i_b, bos = 0, _boundary(cu_seqlens, i_n, T)
        eos, boh = tl.maximum(_boundary(cu_seqlens, i_n + 1, T), bos), bos // BLOCK_T + i_n
    return i_b, bos, eos, boh


@triton.jit
def chunk_bounds(
    i_c: tl.tensor, cu_seqlens: tl.tensor, num_seqs: tl.tensor, T: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's row of the batch, its first token and the end of its sequence. An unused chunk starts past that end."""
    i_n = i_c // tl.cdiv(T, BLOCK_T) if cu_seqlens is None else find_seq_idx(cu_seqlens, num_seqs, i_c, BLOCK_T, T)
    i_b, bos, eos, boh = sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    return i_b, tl.where(i_c < boh, eos, bos + (i_c - boh) * BLOCK_T), eos


@triton.jit
def _boundary(cu_seqlens: tl.tensor, index: tl.tensor, T: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), T).to(tl.int32)
