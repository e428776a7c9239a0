"""DeepSeek-V4's compressor.

Tokens are [B, S, hidden], or [T, hidden] with `cu_seqlens`. A sequence's first `seqused` tokens are consumed, and the
first stands at `start_pos`. The entries that they complete come out as [B, ceil(S / ratio), D], or back to back as
[min(T, T // ratio + B), D], with zeros after them. The rotary tables have a row for each of those rows.

The state is [pages, page size, 2 * coff * D]. Position t is row `t % page size` of the page in column
`t // page size` of the block table, which wraps round. Pages 0 and below do not exist. Without a table, page `b` is
the ring of sequence `b`.
"""

import math

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, accumulator_dtype, empty
from opweld.fake_impls.paging import MOST_POSITIONS, capacity_of, count_packed

MOST_CHANNELS = 2048


def compressor_forward(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor | None,
    ape: Tensor,
    norm_weight: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    state_block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    start_pos: Tensor | None = None,
    rope_head_dim: int = 64,
    cmp_ratio: int = 4,
    coff: int = 1,
    norm_eps: float = 1e-6,
) -> Tensor:
    """Pool every `cmp_ratio` tokens into one normalised, rotated entry. With `coff` 2, the windows overlap."""
    checks = Checks("compressor", x.device)
    checks.between("cmp_ratio", cmp_ratio, 1, MOST_POSITIONS // 4)
    checks.between("coff", coff, 1, 2)
    checks.not_negative("norm_eps", norm_eps)
    batch, rows = _check_tokens(checks, x, cu_seqlens, cmp_ratio)
    checks.tensor("seqused", seqused, INDICES, (batch,))
    checks.tensor("start_pos", start_pos, INDICES, (batch,))

    checks.tensor("norm_weight", norm_weight, shape=("head size",))
    size = norm_weight.shape[0]
    checks.between("the head size", size, 2, MOST_CHANNELS)
    checks.between("rope_head_dim", rope_head_dim, 0, size)
    for name, channels in (("the head size", size), ("rope_head_dim", rope_head_dim)):
        if channels % 2:
            raise checks.refuse(name, channels, "even, since channels are rotated in pairs")
    checks.tensor("wkv", wkv, (x.dtype,), (coff * size, x.shape[-1]))
    checks.tensor("wgate", wgate, (x.dtype,), wkv.shape)
    checks.tensor("ape", ape, shape=(cmp_ratio, coff * size))
    checks.tensor("rope_sin", rope_sin, shape=(*rows, rope_head_dim))
    checks.tensor("rope_cos", rope_cos, shape=(*rows, rope_head_dim))

    if (state_cache := given_state(state_cache)) is not None:
        pages = batch if state_block_table is None else "pages"
        checks.tensor("state_cache", state_cache, (accumulator_dtype(x),), (pages, "page size", 2 * coff * size))
        checks.writable("state_cache", state_cache)
        checks.tensor("state_block_table", state_block_table, INDICES, (batch, "pages of a sequence"))
        capacity = capacity_of(state_cache, state_block_table)
        checks.between("the number of a sequence's rows in state_cache", capacity, coff * cmp_ratio, MOST_POSITIONS)
    elif state_block_table is not None or start_pos is not None:
        raise checks.refuse("state_cache", None, "given along with state_block_table or start_pos")
    return empty(x, (*rows, size))


def given_state(state_cache: Tensor | None) -> Tensor | None:
    """The placeholder that `absent` makes stands for no state too."""
    return None if state_cache is None or state_cache.shape == (0,) else state_cache


def entry_rows(x: Tensor, cu_seqlens: Tensor | None, ratio: int) -> tuple[int, ...]:
    """The output's shape but for its channels."""
    if cu_seqlens is None:
        return x.shape[0], (x.shape[1] + ratio - 1) // ratio
    return (torch.sym_min(x.shape[0], x.shape[0] // ratio + cu_seqlens.shape[0] - 1),)


def _check_tokens(checks: Checks, x: Tensor, cu_seqlens: Tensor | None, ratio: int) -> tuple[int, tuple[int, ...]]:
    checks.tensor("x", x, shape=("batch", "tokens", "hidden") if cu_seqlens is None else ("packed tokens", "hidden"))
    checks.between("the number of tokens", math.prod(x.shape[:-1]), 0, MOST_POSITIONS // 2)
    batch = x.shape[0] if cu_seqlens is None else count_packed(checks, "cu_seqlens", cu_seqlens)
    return batch, entry_rows(x, cu_seqlens, ratio)
