"""The ops as Python functions. Each traces under `torch.compile(fullgraph=True)`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)
from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.cross_entropy import MOST_LOGITS

_ops = torch.ops.opweld

# These take the arguments of their schemas, by position or by keyword.
rms_norm = _ops.rms_norm
add_rms_norm = _ops.add_rms_norm
gated_rms_norm = _ops.gated_rms_norm
causal_conv1d = _ops.causal_conv1d
causal_conv1d_update = _ops.causal_conv1d_update
gdn_gating_proj = _ops.gdn_gating_proj
gdn_norm_gating_proj = _ops.gdn_norm_gating_proj
gated_activation = _ops.gated_activation
summarize_mask = _ops.summarize_mask
moe_route = _ops.moe_route
moe_sort = _ops.moe_sort
moe_combine = _ops.moe_combine
fused_moe_step = _ops.fused_moe_step
fused_linear = _ops.fused_linear
fused_qkv = _ops.fused_qkv
fused_gate_up = _ops.fused_gate_up
cache_attention = _ops.cache_attention
visible_range = _ops.visible_range
merge_attention_states = _ops.merge_attention_states
accept_drafts = _ops.accept_drafts
compressor = _ops.compressor
lightning_indexer = _ops.lightning_indexer
quant_lightning_indexer = _ops.quant_lightning_indexer
quant_lightning_indexer_metadata = _ops.quant_lightning_indexer_metadata
indexer_quantize = _ops.indexer_quantize
indexer_compress_epilog = _ops.indexer_compress_epilog
sparse_attn_sharedkv = _ops.sparse_attn_sharedkv
sparse_attn_sharedkv_metadata = _ops.sparse_attn_sharedkv_metadata
kv_quant_sparse_attn_sharedkv = _ops.kv_quant_sparse_attn_sharedkv
kv_quant_sparse_attn_sharedkv_metadata = _ops.kv_quant_sparse_attn_sharedkv_metadata
kv_compress_epilog = _ops.kv_compress_epilog
mla_decode = _ops.mla_decode
typhoon_mla = _ops.typhoon_mla
blitz_sparse_attention = _ops.blitz_sparse_attention
hyper_connection = _ops.hyper_connection
hyper_head = _ops.hyper_head
hyper_mix = _ops.hyper_mix


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`. The parameters may have another dtype than the input."""
    return _ops.layer_norm(input, _as_shape(normalized_shape), weight, bias, eps, out_dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Layer norm of `x + residual`, and that sum."""
    return _ops.add_layer_norm(x, residual, _as_shape(normalized_shape), weight, bias, eps, out_dtype)


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: str = "half",
    rotary_dim: int | None = None,
    start: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Rotate `rotary_dim` channels from `start` of q and k, both [B, heads, S, D].

    The tables are [S, W] or [B, S, W], with one entry for each pair or for each channel. `layout` pairs channels as
    "half" (i with i + rotary_dim / 2), "interleaved" (neighbours) or "interleaved_to_half" (read as neighbours, written
    as halves).
    """
    rotated_q, rotated_k = _ops.rope(q, k, cos, sin, layout, rotary_dim, start)
    return rotated_q, None if k is None else rotated_k


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _ops.gated_activation(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"opweld.geglu: approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return _ops.gated_activation(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    softcap: float | None = None,
    window: int | tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    bottom_right: bool = False,
    mask_summary: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `torch.nn.functional.scaled_dot_product_attention`, with more variants by keyword.

    softcap: scores become `softcap * tanh(scores / softcap)` before they are masked.
    window: `(left, right)`, the keys seen on each side of a query's own, -1 being no bound. A single number is a
        transformers `sliding_window`: it hides keys that are that many positions away or more.
    sinks: one logit for each query head, which joins the softmax and has no value.
    bottom_right: align the last query with the last key, as a KV cache needs, instead of the first with the first.
    mask_summary: from `summarize_mask`, to share one summary between layers.
    return_lse: also return each row's log-sum-exp, a natural logarithm in float32.
    """
    name = "opweld.scaled_dot_product_attention"
    if isinstance(window, int) and window < 1:
        raise ValueError(f"{name}: window is {window}, but must be 1 or more, or a pair (left, right)")
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ValueError(f"{name}: query, key and value must have 2 dimensions or more")
    left, right = (-1, -1) if window is None else (window - 1, window - 1) if isinstance(window, int) else window

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(autocast(tensor), max(rank, 4)) for tensor in (query, key, value))
    if not enable_gqa and k.shape[-3] not in (1, q.shape[-3]):
        raise ValueError(f"{name}: key has {k.shape[-3]} heads and query {q.shape[-3]}, which needs enable_gqa=True")
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or v.shape[:-3] != batch:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    mask = None if attn_mask is None else _with_rank(attn_mask, q.dim())
    if mask is not None and mask.dim() > 4:
        mask = _merge_batch(mask, batch)
    q, k, v = (_merge_batch(tensor, batch) for tensor in (q, k, v))

    settings = (scale, is_causal, bottom_right, left, right, softcap or 0.0)
    out, lse, _ = _ops.flash_attention(q, k, v, mask, mask_summary, sinks, *settings, **dropout_of(q, k, dropout_p))
    if rank != 4:
        shape = (*batch, *out.shape[1:])[-rank:]
        out, lse = out.reshape(shape), lse.reshape(shape[:-1])
    return (out, lse) if return_lse else out


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    most_logits: int = MOST_LOGITS,
) -> Tensor:
    """The cross-entropy of `linear(x, weight, bias)` over its last axis, in float32.

    logit_scale, softcap: the logits are scaled, and then become `softcap * tanh(logits / softcap)`.
    most_logits: how many logits forward holds at once. Backward computes any further ones again.
    """
    checks = Checks("linear_cross_entropy", x.device)
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    checks.tensor("x", x, shape=(*x.shape[:-1], "inputs"))
    checks.tensor("target", target, INDICES, x.shape[:-1])
    operands = (autocast(_with_rank(x, 2).flatten(0, -2)), autocast(weight), target.flatten())
    settings = (ignore_index, label_smoothing, logit_scale, softcap or 0.0, most_logits)
    losses, _, _ = _ops.linear_cross_entropy_forward(*operands, None if bias is None else autocast(bias), *settings)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


def kv_cache_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    counts: Tensor | None = None,
) -> None:
    """Write [B, heads, T, D] keys and values into a cache. A token whose place is not in the cache is left out.

    positions: [B, T], of each token; or [B] or a scalar, of the first of T consecutive ones.
    counts: [B], to write only so many of each sequence's tokens.
    """
    _ops.kv_cache_append(k, v, k_cache, v_cache, positions, block_table, k_scales, v_scales, format, counts)


def rope_cache_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    **options: Any,
) -> Tensor:
    """`rope` of q and k, and `kv_cache_append` of k and v, in one launch. Returns the rotated q.

    The options are `counts`, `layout` and `rotary_dim`, as in those two; and for an RMS norm of each head before it is
    rotated, `q_norm_weight`, `k_norm_weight`, `eps` and `weight_offset`.
    """
    cache = (k_cache, v_cache, positions, block_table, k_scales, v_scales, format)
    return _ops.rope_cache_append(q, k, v, cos, sin, *cache, **options)


def moe_topk_softmax(
    gating_output: Tensor,
    topk: int,
    topk_weight: Tensor | None = None,
    topk_ids: Tensor | None = None,
    renormalize: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each token's `topk` largest softmax probabilities in float32, descending, and their int32 ids.

    The results are written to `topk_weight` and `topk_ids` where those are given.
    """
    weights, ids = _ops.moe_topk_softmax(gating_output, topk, renormalize=renormalize)
    checks = Checks("moe_topk_softmax", gating_output.device)
    checks.tensor("topk_weight", topk_weight, shape=weights.shape)
    checks.tensor("topk_ids", topk_ids, INDICES, ids.shape)
    return (
        weights if topk_weight is None else topk_weight.copy_(weights),
        ids if topk_ids is None else topk_ids.copy_(ids),
    )


def _as_shape(shape: int | Sequence[int]) -> Sequence[int]:
    return shape if isinstance(shape, Sequence) else (shape,)


def dropout_of(q: Tensor, k: Tensor, dropout_p: float) -> dict[str, Any]:
    """The keywords of an attention op for one call's dropout."""
    return {"dropout_p": dropout_p, "noise": _ops.dropout_noise(q, k)} if dropout_p else {}


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if lowered else tensor


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _merge_batch(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[0] == batch[0]:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
