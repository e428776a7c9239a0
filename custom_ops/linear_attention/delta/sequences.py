"""Where a sequence's tokens and chunks lie. Sequences are the rows of a batch, or varlen: end to end in one row.

What the kernels keep about a chunk is indexed by i_c. Varlen sequence n begins at `boh = bos // BLOCK_T + n`, which
leaves room for its ragged end and needs no table of chunks.

An update gives chunks only to long sequences, which have half a chunk of tokens or more. Such a one has no more chunks
than whole halves, so it begins at `boh = bos // (BLOCK_T // 2)`, and the short ones take no room of their own.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.varlen import load_bound

_LONG_SEQUENCE = tl.constexpr(reference.LONG_SEQUENCE)


@triton.jit
def sequence_bounds(
    i_n: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's row of the batch, its first token, the token past its last, and its first chunk."""
    if cu_seqlens is None:
        i_b, bos, eos, boh = i_n, 0, T, i_n * tl.cdiv(T, BLOCK_T)
    else:
        i_b, bos = 0, load_bound(cu_seqlens, i_n, T)
        eos, boh = tl.maximum(load_bound(cu_seqlens, i_n + 1, T), bos), bos // BLOCK_T + i_n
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
def long_sequence_bounds(
    i_n: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`sequence_bounds` for the chunks of an update, in which a short sequence has no tokens."""
    tl.static_assert(BLOCK_T // 2 <= _LONG_SEQUENCE)
    i_b, bos, eos, _ = sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    return i_b, bos, tl.where(eos - bos >= _LONG_SEQUENCE, eos, bos), bos // (BLOCK_T // 2)


@triton.jit
def long_chunk_bounds(
    i_c: tl.tensor, cu_seqlens: tl.tensor, num_seqs: tl.tensor, T: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`chunk_bounds` for an update. A chunk can belong only to the sequence in which the row's half i_c ends."""
    i_n = find_seq_idx(cu_seqlens, num_seqs, (i_c + 1) * (BLOCK_T // 2) - 1, None, T)
    i_b, bos, eos, boh = long_sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    is_used = (i_c >= boh) & (i_c - boh < tl.cdiv(eos - bos, BLOCK_T))
    return i_b, tl.where(is_used, bos + (i_c - boh) * BLOCK_T, eos), eos


@triton.jit(do_not_specialize=["num_seqs", "T"])
def list_long_sequences(
    long_seqs: tl.tensor, cu_seqlens: tl.tensor, num_seqs: tl.tensor, T: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    """Stores how many there are, and then their indices. One program does it all."""
    count = tl.zeros((), tl.int32)
    for start_n in range(0, num_seqs, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask = offs_n < num_seqs
        lengths = load_bound(cu_seqlens, offs_n + 1, T, mask) - load_bound(cu_seqlens, offs_n, T, mask)
        is_long = mask & (lengths >= _LONG_SEQUENCE)
        tl.store(long_seqs + count + tl.cumsum(is_long.to(tl.int32)), offs_n, is_long)
        count += tl.sum(is_long.to(tl.int32))
    tl.store(long_seqs, count)
