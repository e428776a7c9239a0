"""DeepSeek-V4's compressor."""

import math

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, accumulator_dtype, empty
from opweld.fake_impls.paging import MAX_POSITIONS, capacity_of, count_packed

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
    """DeepSeek-V4's compressor: pool every `cmp_ratio` tokens into one normalised, rotated entry of D channels.

    The values are `linear(x, wkv)`, and each channel's weights are a softmax over the tokens of
    `linear(x, wgate) + ape`. The two projections run on cuBLAS. It has no gradients.

    Args:
        x: [B, S, hidden], or [T, hidden] with `cu_seqlens`.
        wkv, wgate: [coff * D, hidden], for an even D up to 2,048.
        state_cache: float32 [pages, page size, 2 * coff * D], updated in place; or None for whole sequences. A sequence
            needs `coff * cmp_ratio` rows or more. Any split of it into calls then gives the entries of the whole.
        ape: [cmp_ratio, coff * D].
        norm_weight, norm_eps: [D] and a number, for the entry's RMS norm.
        rope_sin, rope_cos, rope_head_dim: The entry's last `rope_head_dim` channels are rotated in neighbouring pairs.
            The tables have a row of that many for each row of the result.
        state_block_table: [B, pages of a sequence]. Position t is row `t % page size` of the page in column
            `t // page size`, which wraps round. Pages 0 and below do not exist. Without a table, page b is the ring
            buffer of sequence b.
        cu_seqlens: [B + 1]: the bounds of varlen sequences.
        seqused, start_pos: [B]: how many of a sequence's tokens are consumed, and the position of the first.
        coff: With 2, an entry also pools the `cmp_ratio` tokens before its own, through the first half of each
            projection.

    Returns:
        The entries that this call completes, and then zeros: [B, ceil(S / cmp_ratio), D], or with `cu_seqlens` back to
            back as [min(T, T // cmp_ratio + B), D].
    """
    checks = Checks("compressor", x.device)
    checks.between("cmp_ratio", cmp_ratio, 1, MAX_POSITIONS // 4)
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
        checks.between("the number of a sequence's rows in state_cache", capacity, coff * cmp_ratio, MAX_POSITIONS)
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
    checks.between("the number of tokens", math.prod(x.shape[:-1]), 0, MAX_POSITIONS // 2)
    batch = x.shape[0] if cu_seqlens is None else count_packed(checks, "cu_seqlens", cu_seqlens)
    return batch, entry_rows(x, cu_seqlens, ratio)
