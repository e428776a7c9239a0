"""Attention and the mask summary in plain torch."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.flash.window import LocalWindow, local_window
from opweld.custom_ops.common.dropout import dropout_mask, keep_scale
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.flash import SUMMARY_BLOCK, summary_blocks

# A key whose mask value lies this far below its row's best counts as hidden. Its weight is exactly 0 unless the scores
# themselves differ by nearly as much. The gap is small enough that float16's minimum hides a key.
HIDING_GAP = 60_000.0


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
    batch, heads, q_len, head_size = q.shape
    _, kv_heads, k_len, _ = k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    scores = _qk(q, k) * (head_size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distances = (_diagonals(q_len, k_len, q.device) - (k_len - q_len if bottom_right else 0)).abs()
        scores = scores - alibi_slopes.to(scores.dtype)[..., None, None] * distances
    in_window = _in_window(
        local_window(q_len, k_len, causal, bottom_right, window_left, window_right), q_len, k_len, q.device
    )
    shift = scores.new_zeros(())
    if mask is not None:
        values = _mask_values(mask, mask_fill, scores.dtype)
        if mask.dtype == torch.bool:
            scores = scores.where(mask, values)
        else:
            scores = scores if mask_fill is None else scores.where(values > mask_fill, 0)
            scores = (scores + values).masked_fill(values == -math.inf, -math.inf)
        shift = _shift(values.where(in_window, -math.inf))
    # The last column is the sink: it takes part in the softmax, and has no value.
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(scores.dtype)
    scores = torch.cat((scores.where(in_window, -math.inf), sink[:, None, None].expand(batch, heads, q_len, 1)), -1)

    row_max = scores.detach().amax(-1, keepdim=True)
    sees_nothing = row_max == -math.inf
    p = torch.exp(scores - row_max.masked_fill(sees_nothing, 0))
    row_sum = p.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
    p = (p / row_sum)[..., :-1]
    if dropout_p and noise is not None:
        p = p * dropout_mask(noise, q_len, dropout_p) * keep_scale(dropout_p)
    out = p.to(v.dtype) @ v
    lse = (row_max + row_sum.log()).masked_fill(sees_nothing, -math.inf)
    shifted_lse = (row_max - shift + row_sum.log()) * math.log2(math.e)
    return out, lse.squeeze(-1), shifted_lse.squeeze(-1).detach()


def flash_attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor, *arguments: Any
) -> tuple[Tensor | None, ...]:
    q, k, v, mask, summary, sinks, *settings = arguments
    return reference_gradients(
        lambda q, k, v, sinks: flash_attention(q, k, v, mask, summary, sinks, *settings),
        (q, k, v, sinks),
        (grad_out, grad_lse),
    )


def biased_attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor, *arguments: Any
) -> tuple[Tensor | None, ...]:
    q, k, v, mask, summary, sinks, *settings = arguments
    return reference_gradients(
        lambda q, k, v, sinks, mask: flash_attention(q, k, v, mask, summary, sinks, *settings),
        (q, k, v, sinks, mask),
        (grad_out, grad_lse),
    )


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
    before, *q_spans, after = _segments(cu_seqlens_q, q.shape[1])
    _, *k_spans, _ = _segments(cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, k.shape[1])
    slopes = [None] * len(q_spans) if alibi_slopes is None else alibi_slopes.expand(len(q_spans), -1)
    settings = (None, None, None, scale, causal, bottom_right, window_left, window_right, softcap, None)
    segments = [(before, slice(0), None), *zip(q_spans, k_spans, slopes, strict=True), (after, slice(0), None)]
    results = []
    for queries, keys, slope in segments:
        words = None if noise is None else torch.cat((noise[:, queries], noise[:, q.shape[1] :][:, keys]), 1)[None]
        arguments = (q[None, :, queries], k[None, :, keys], v[None, :, keys], *settings, slope, dropout_p, words)
        results.append(flash_attention(*arguments))
    out, lse, shifted_lse = (torch.cat(parts, 2)[0] for parts in zip(*results, strict=True))
    return out, lse, shifted_lse


def varlen_attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor, *arguments: Any
) -> tuple[Tensor | None, ...]:
    q, k, v, *settings = arguments
    return reference_gradients(lambda q, k, v: varlen_attention(q, k, v, *settings), (q, k, v), (grad_out, grad_lse))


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
    window = local_window(q_len, k_len, causal, bottom_right, window_left, window_right)
    in_window = _in_window(window, q_len, k_len, mask.device)
    values = _mask_values(mask, mask_fill, torch.float32).where(in_window, -math.inf)
    shift = _shift(values)
    untouched = (mask if mask.dtype == torch.bool else mask == 0) & in_window
    q_blocks, k_blocks = summary_blocks(q_len), summary_blocks(k_len)

    def in_blocks(flags: Tensor, past_queries: bool) -> Tensor:
        flags = F.pad(flags, (0, k_blocks * SUMMARY_BLOCK - k_len), value=False)
        flags = F.pad(flags, (0, 0, 0, q_blocks * SUMMARY_BLOCK - q_len), value=past_queries)
        return flags.reshape(*mask.shape[:2], q_blocks, SUMMARY_BLOCK, k_blocks, SUMMARY_BLOCK)

    needed = in_blocks(needed_keys(values), past_queries=False).any((3, 5))
    full = in_blocks(untouched, past_queries=True).all((3, 5))
    sections = (_block_lists(needed, full), _block_lists(needed.mT, full.mT), shift.view(torch.int32))
    return torch.cat([section.flatten(2) for section in sections], -1)


def needed_keys(values: Tensor) -> Tensor:
    """Where an additive mask leaves a key any weight."""
    return ~(values - _shift(values) < -HIDING_GAP)


def _qk(q: Tensor, k: Tensor) -> Tensor:
    """Rounded as in eager code, but for those that overflow float16, which the scale may yet bring back in range."""
    qk = (q @ k.mT).to(accumulator_dtype(q))
    return qk.where(qk.isfinite(), q.float() @ k.float().mT) if q.dtype == torch.float16 else qk


def _segments(cu_seqlens: Tensor, tokens: int) -> list[slice]:
    """What comes before the first sequence, each sequence, and what comes after the last."""
    bounds = cu_seqlens.clamp(0, tokens).cummax(0).values.tolist()
    return [slice(*ends) for ends in itertools.pairwise([0, *bounds, tokens])]


def _diagonals(q_len: int, k_len: int, device: torch.device) -> Tensor:
    return torch.arange(k_len, device=device) - torch.arange(q_len, device=device)[:, None]


def _in_window(window: LocalWindow, q_len: int, k_len: int, device: torch.device) -> Tensor:
    diagonal = _diagonals(q_len, k_len, device)
    return (diagonal >= window.min_diag) & (diagonal <= window.max_diag)


def _mask_values(mask: Tensor, mask_fill: float | None, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf if mask_fill is None else mask_fill)


def _shift(values: Tensor) -> Tensor:
    best = F.pad(values, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    return best.where((best < 0) & (best > -math.inf), 0)


def _block_lists(needed: Tensor, full: Tensor) -> Tensor:
    blocks = needed.shape[-1]
    index = torch.arange(blocks, device=needed.device)
    run_lengths = index - torch.where(full, -1, index).cummax(-1).values
    longest, end = F.pad(run_lengths, (1, 0)).max(-1, keepdim=True)
    start = end - longest
    listed = needed & ((index < start) | (index >= end))
    order = torch.where(listed, index, 2 * blocks - index).argsort(-1)
    return torch.cat((start, end, listed.sum(-1, keepdim=True), order), -1).int()
