"""Sequences that lie end to end in one row of T tokens. Their bounds are clamped to it, and the rest is padding."""

import itertools
from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

_PADDING_ROWS = tl.constexpr(8)


def each_sequence(cu_seqlens: Tensor, state_indices: Tensor | None, T: int) -> Iterator[tuple[slice, Tensor]]:
    """For the references: the tokens of each sequence that has any, and its slot as a tensor of [1]."""
    for index, (bos, eos) in enumerate(itertools.pairwise(cu_seqlens.clamp(0, T).tolist())):
        if bos < eos:
            slot = cu_seqlens.new_tensor([index]) if state_indices is None else state_indices[index, None]
            yield slice(bos, eos), slot


@triton.jit
def load_bound(cu_seqlens: tl.tensor, index: tl.tensor, T: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index, mask), 0), T).to(tl.int32)


@triton.jit
def zero_padding(
    pointers: tl.tensor,
    stride_t: tl.tensor,
    mask: tl.tensor,
    cu_seqlens: tl.tensor,
    i_n: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
) -> None:
    """Sequence i_n's share of the tokens before and after all sequences. `pointers` are some channels of token 0."""
    first = load_bound(cu_seqlens, 0, T)
    covered = tl.maximum(load_bound(cu_seqlens, num_seqs, T) - first, 0)
    for block in range(tl.cast(i_n, tl.int32), tl.cdiv(T - covered, _PADDING_ROWS), num_seqs):
        offs_t = tl.cast(block, tl.int64) * _PADDING_ROWS + tl.arange(0, _PADDING_ROWS)[:, None]
        offs_t = tl.where(offs_t < first, offs_t, offs_t + covered)
        tl.store(pointers[None, :] + offs_t * stride_t, 0.0, (offs_t < T) & mask[None, :])
