"""Where a sequence's tokens and chunks lie. Sequences are the rows of a batch, or packed end to end in one row.

What the kernels keep about a chunk is indexed by its slot. Packed sequence n begins at slot `start // CHUNK + n`,
which leaves room for its ragged end and needs no table of chunks.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.varlen import find_seq_idx


@triton.jit
def span_of(
    sequence: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's row of the batch, its first token, the token past its last, and its first slot."""
    if cu_seqlens is None:
        row, start, end, first_slot = sequence, 0, length, sequence * tl.cdiv(length, CHUNK)
    else:
        row, start = 0, _boundary(cu_seqlens, sequence, length)
        end, first_slot = tl.maximum(_boundary(cu_seqlens, sequence + 1, length), start), start // CHUNK + sequence
    return row, start, end, first_slot


@triton.jit
def chunk_in(
    slot: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's row of the batch, its first token and the end of its sequence. An unused slot starts past that end."""
    if cu_seqlens is None:
        sequence = slot // tl.cdiv(length, CHUNK)
    else:
        sequence = find_seq_idx(cu_seqlens, sequences, slot, CHUNK, length)
    row, start, end, first_slot = span_of(sequence, cu_seqlens, length, CHUNK)
    return row, tl.where(slot < first_slot, end, start + (slot - first_slot) * CHUNK), end


@triton.jit
def _boundary(cu_seqlens: tl.tensor, index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), length).to(tl.int32)
