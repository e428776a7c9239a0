"""Flash attention over a dense or varlen batch, and the summary that lets it skip the hidden parts of a mask."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, absent, accumulator_dtype, broadcasts, empty, empty_heads

# A head up to the first size fits in one tile. A wider one is split along its channels.
MAX_HEAD_SIZE, MAX_WIDE_HEAD_SIZE = 256, 1024
# Positions and their differences are 32-bit inside the kernels.
MAX_LENGTH = 2**29
# So are the positions of varlen sequences after each is padded by up to a summary's block.
MAX_SEQUENCES = 2**22

# A summary has one record for each batch and head of the mask. It cuts the mask into square blocks, and holds:
#   1. a block list for each row of blocks;
#   2. a block list for each column of blocks;
#   3. each query's shift, as the bits of a float32: the largest mask value in its row if that is negative, else 0.
# A block list is the start and end of the longest run of full blocks, the number of other blocks that must be visited,
# then the indices of all blocks: those to visit first, in order, and the rest backwards.
SUMMARY_BLOCK = 128
LIST_HEADER = 3


def summary_blocks(length: int) -> int:
    return (length + SUMMARY_BLOCK - 1) // SUMMARY_BLOCK


def summary_sections(q_len: int, k_len: int) -> tuple[int, int, int]:
    q_blocks, k_blocks = summary_blocks(q_len), summary_blocks(k_len)
    return q_blocks * (LIST_HEADER + k_blocks), k_blocks * (LIST_HEADER + q_blocks), q_len


def summarize_mask(
    mask: Tensor,
    q_len: int,
    k_len: int,
    causal: bool = False,
    bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    mask_fill: float | None = None,
) -> Tensor:
    """Find the blocks of a dense mask that attention must visit, once for all the layers that share it.

    Args:
        mask: Boolean, where True is seen, or additive. It is 4-D, and broadcasts to [B, heads, q_len, k_len].
        causal, bottom_right, window_left, window_right: The same as in the attention call. -1 is no bound.
        mask_fill: The score of a key that a boolean mask hides, for a call of `torch.ops.opweld.flash_attention` that
            has one; `-inf` by default. An additive mask's entries that are no greater take the place of their scores.

    Returns:
        The `mask_summary` for `scaled_dot_product_attention`. It belongs to this mask's contents and to this release of
        opweld, so do not store it.
    """
    checks = Checks("summarize_mask", mask.device)
    check_window(checks, q_len, k_len, window_left, window_right)
    checks.tensor("mask", mask, (torch.bool, *FLOATS), ("batch", "heads", "queries", "keys"))
    check_mask(checks, mask, (*mask.shape[:2], q_len, k_len))
    return empty(mask, _summary_shape(mask, q_len, k_len), torch.int32)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    summary: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    mask_fill: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention over [B, heads, S, D] tensors: the output, its log-sum-exp, and the row state that backward needs."""
    op = "flash_attention"
    checks = _check(op, q, k, v, mask, summary, sinks, window_left, window_right, softcap, mask_fill, alibi_slopes)
    _check_dropout(checks, q, k, dropout_p, noise)
    lse = empty(q, q.shape[:3], accumulator_dtype(q))
    return empty_heads(q, v.shape[3]), lse, empty(lse)


def flash_attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    shifted_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    mask_fill: float | None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of flash_attention for q, k, v and the sinks."""
    op = "flash_attention_backward"
    checks = _check(op, q, k, v, mask, summary, sinks, window_left, window_right, softcap, mask_fill, alibi_slopes)
    _check_dropout(checks, q, k, dropout_p, noise)
    _check_results(checks, grad_out, grad_lse, out, shifted_lse, q, v)
    return empty_heads(q), empty_heads(k), empty_heads(v), absent(q) if sinks is None else empty(sinks)


def biased_attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    shifted_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    summary: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    mask_fill: float | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """flash_attention_backward, and then the gradient of an additive mask."""
    Checks("biased_attention_backward", q.device).tensor("mask", mask)
    settings = (scale, causal, bottom_right, window_left, window_right, softcap, mask_fill, alibi_slopes)
    arguments = (grad_out, grad_lse, out, shifted_lse, q, k, v, mask, summary, sinks, *settings, dropout_p, noise)
    return *flash_attention_backward(*arguments), empty(mask)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """flash_attention within each of the sequences that are packed end to end in [heads, tokens, D] tensors."""
    op = "varlen_attention"
    checks = _check_varlen(op, q, k, v, cu_seqlens_q, cu_seqlens_k, window_left, window_right, softcap, alibi_slopes)
    _check_dropout(checks, q, k, dropout_p, noise)
    lse = empty(q, q.shape[:2], accumulator_dtype(q))
    return _empty_varlen(q, v.shape[2]), lse, empty(lse)


def varlen_attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    shifted_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    scale: float | None,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of varlen_attention for q, k and v."""
    op = "varlen_attention_backward"
    checks = _check_varlen(op, q, k, v, cu_seqlens_q, cu_seqlens_k, window_left, window_right, softcap, alibi_slopes)
    _check_dropout(checks, q, k, dropout_p, noise)
    _check_results(checks, grad_out, grad_lse, out, shifted_lse, q, v)
    return _empty_varlen(q, q.shape[2]), _empty_varlen(k, k.shape[2]), _empty_varlen(v, v.shape[2])


def _empty_varlen(like: Tensor, width: int) -> Tensor:
    """A [heads, tokens, width] tensor stored as [tokens, heads, width]."""
    heads, tokens, _ = like.shape
    return torch.empty_strided((heads, tokens, width), (width, heads * width, 1), dtype=like.dtype, device=like.device)


def _summary_shape(mask: Tensor, q_len: int, k_len: int) -> tuple[int, int, int]:
    return mask.shape[0], mask.shape[1], sum(summary_sections(q_len, k_len))


def _check(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    summary: Tensor | None,
    sinks: Tensor | None,
    window_left: int,
    window_right: int,
    softcap: float,
    mask_fill: float | None,
    alibi_slopes: Tensor | None,
) -> Checks:
    checks = Checks(op, q.device)
    checks.tensor("q", q, shape=("batch", "heads", "queries", "head size"))
    _check_operands(checks, q, k, v, window_left, window_right, softcap)
    (batch, heads, q_len, _), k_len = q.shape, k.shape[2]
    checks.tensor("sinks", sinks, shape=(heads,))
    check_slopes(checks, alibi_slopes, batch, heads)
    if mask is not None:
        check_mask(checks, mask, (batch, heads, q_len, k_len))
        checks.tensor("summary", summary, (torch.int32,), _summary_shape(mask, q_len, k_len))
    elif summary is not None or mask_fill is not None:
        raise checks.refuse("mask", None, "given along with a summary or a mask_fill")
    return checks


def _check_varlen(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    window_left: int,
    window_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> Checks:
    checks = Checks(op, q.device)
    checks.tensor("q", q, shape=("heads", "tokens", "head size"))
    _check_operands(checks, q, k, v, window_left, window_right, softcap)
    check_running_totals(checks, cu_seqlens_q, cu_seqlens_k)
    check_slopes(checks, alibi_slopes, cu_seqlens_q.shape[0] - 1, q.shape[0])
    return checks


def _check_operands(
    checks: Checks, q: Tensor, k: Tensor, v: Tensor, window_left: int, window_right: int, softcap: float
) -> None:
    *batch, heads, q_len, head_size = q.shape
    checks.tensor("k", k, (q.dtype,), (*batch, "key heads", "keys", head_size))
    *_, kv_heads, k_len, _ = k.shape
    checks.tensor("v", v, (q.dtype,), (*batch, kv_heads, k_len, "value size"))
    if kv_heads == 0 or heads % kv_heads:
        raise checks.refuse("k's head count", kv_heads, f"a divisor of q's {heads}")
    checks.between("q's head size", head_size, 1, MAX_WIDE_HEAD_SIZE)
    checks.between("v's head size", v.shape[-1], 1, MAX_WIDE_HEAD_SIZE)
    check_window(checks, q_len, k_len, window_left, window_right)
    checks.not_negative("softcap", softcap)


def _check_dropout(checks: Checks, q: Tensor, k: Tensor, dropout_p: float, noise: Tensor | None) -> None:
    checks.share("dropout_p", dropout_p)
    checks.tensor("noise", noise, (torch.int32,), noise_shape(q, k))
    if noise is None and dropout_p:
        raise checks.refuse("noise", None, "drawn by dropout_noise(q, k), since dropout_p is not 0")


def noise_shape(q: Tensor, k: Tensor) -> tuple[int, ...]:
    """A word for each of a head's queries, and then for each of its keys."""
    return *q.shape[:-2], q.shape[-2] + k.shape[-2]


def _check_results(
    checks: Checks, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor, q: Tensor, v: Tensor
) -> None:
    rows = q.shape[:-1]
    checks.tensor("out", out, (q.dtype,), (*rows, v.shape[-1]))
    checks.tensor("grad_out", grad_out, (q.dtype,), out.shape)
    checks.tensor("shifted_lse", shifted_lse, (accumulator_dtype(q),), rows)
    checks.tensor("grad_lse", grad_lse, shape=rows)


def check_running_totals(checks: Checks, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None) -> None:
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDICES, ("sequences + 1",))
    if isinstance(count := cu_seqlens_q.shape[0], int):
        checks.between("cu_seqlens_q's length", count, 1, MAX_SEQUENCES + 1)
    checks.tensor("cu_seqlens_k", cu_seqlens_k, INDICES, cu_seqlens_q.shape)


def check_slopes(checks: Checks, alibi_slopes: Tensor | None, batch: int, heads: int) -> None:
    if alibi_slopes is not None:
        checks.tensor("alibi_slopes", alibi_slopes, shape=(heads,) if alibi_slopes.dim() == 1 else (batch, heads))


def check_window(checks: Checks, q_len: int, k_len: int, window_left: int, window_right: int) -> None:
    for name, length in (("the number of queries", q_len), ("the number of keys", k_len)):
        # A symbolic length is left to the real call, which keeps the limit out of the graph's guards.
        if isinstance(length, int):
            checks.between(name, length, 0, MAX_LENGTH)
    for name, reach in (("window_left", window_left), ("window_right", window_right)):
        if reach < -1:
            raise checks.refuse(name, reach, "0 or more, or -1 for no bound")


def check_mask(checks: Checks, mask: Tensor, scores: tuple[int, ...]) -> None:
    checks.tensor("mask", mask, (torch.bool, *FLOATS))
    if mask.dim() != 4 or not broadcasts(mask.shape, scores):
        raise checks.refuse("mask", f"of shape {list(mask.shape)}", f"4-D and broadcastable to {list(scores)}")
