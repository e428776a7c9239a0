"""The ops as Python functions. Each traces under `torch.compile(fullgraph=True)`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from opweld.fake_impls import experts, flash, glu, norm, speculation, tokens
from opweld.fake_impls.checks import INDICES, Checks
from opweld.functional.losses import linear_cross_entropy as linear_cross_entropy
from opweld.functional.wrapping import autocast, wrap_op

_ops = torch.ops.opweld

rms_norm = wrap_op(norm.rms_norm)
add_rms_norm = wrap_op(norm.add_rms_norm)
gated_rms_norm = wrap_op(norm.gated_rms_norm)
modulated_norm = wrap_op(norm.modulated_norm)
add_modulated_norm = wrap_op(norm.add_modulated_norm)
gated_activation = wrap_op(glu.gated_activation)
summarize_mask = wrap_op(flash.summarize_mask)
moe_route = wrap_op(experts.moe_route)
moe_sort = wrap_op(experts.moe_sort)
moe_combine = wrap_op(experts.moe_combine)
accept_drafts = wrap_op(speculation.accept_drafts)
sample_tokens = wrap_op(tokens.sample_tokens)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Layer norm over the trailing dimensions, as `torch.nn.functional.layer_norm`.

    Args:
        input: [..., *normalized_shape].
        weight, bias: Of `normalized_shape`. They may be float32 beside a 16-bit input.
        eps: Added to the variance.
        out_dtype: The result's dtype; the input's by default.
    """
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
    """Layer norm of `x + residual`, and that sum, in one kernel.

    x and `residual` have one shape, and may differ in dtype. The other arguments are those of `layer_norm`.

    Returns:
        `(normed, x + residual)`. The sum has the promoted dtype, as does `normed` unless `out_dtype` is given.
    """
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
    """Rotary position embedding (RoPE) of q and k, in one launch.

    Args:
        q, k: [B, heads, S, D], with D up to 4,096. k may have fewer heads, or be None.
        cos, sin: [S, W] or [B, S, W], with an entry for each pair or for each rotated channel. They have no gradient.
        layout: "half" pairs channel i with `i + rotary_dim / 2`, and "interleaved" pairs neighbours.
            "interleaved_to_half" reads neighbours and writes halves, as DeepSeek-V3 does. "axial" is "half" within each
            half of the rotated channels, which Gemma 4's vision tower turns by a patch's column and by its row.
        rotary_dim, start: An even number of channels from `start` is rotated, all by default. The others are copied.

    Returns:
        `(q, k)`, rotated. They are stored as [B, S, heads, D], so the usual transpose and reshape copy nothing.
    """
    rotated_q, rotated_k = _ops.rope(q, k, cos, sin, layout, rotary_dim, start)
    return rotated_q, None if k is None else rotated_k


def qk_norm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    layout: str = "half",
    rotary_dim: int | None = None,
    start: int = 0,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    q_prefix: Tensor | None = None,
    k_prefix: Tensor | None = None,
    q_prefix_weight: Tensor | None = None,
    k_prefix_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """RMS norm of q and k (QK-norm) and then their RoPE, in one pass. For inference: it has no gradient.

    Args:
        q, k, cos, sin, layout, rotary_dim, start: As in `rope`.
        q_weight, k_weight: [D], or None for no gain.
        eps, weight_offset: As in `rms_norm`.
        across_heads: Normalises all heads of a token together, as Wan does. The weights are then [heads * D], with up
            to 16,384 channels.
        q_prefix, k_prefix: [B, heads, P, D]. Tokens that go before those of q and k, as Flux's text goes before its
            image. The tables and the results then have P + S positions.
        q_prefix_weight, k_prefix_weight: The weights of the prefix's own norms.

    Returns:
        `(q, k)`, stored as `rope` stores them.
    """
    settings = (eps, layout, rotary_dim, start, weight_offset, across_heads)
    prefix = (q_prefix, k_prefix, q_prefix_weight, k_prefix_weight)
    rotated_q, rotated_k = _ops.qk_norm_rope(q, k, cos, sin, q_weight, k_weight, *settings, *prefix)
    return rotated_q, None if k is None else rotated_k


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return _ops.gated_activation(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, for two tensors of one shape and dtype."""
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
    """Flash attention with the arguments of torch's SDPA, and a softcap, a sliding window and sinks by keyword.

    It takes head sizes up to 1,024, and 2^29 queries or keys. A large call takes up to 1 GiB of scratch memory in
    backward, and above 256 channels in forward too. It casts under autocast, as torch's does.

    Args:
        query: [..., heads, S, D].
        key, value: [..., key heads, keys, D]. The value's head size may differ.
        attn_mask: Boolean, where True is seen, or additive. It broadcasts to [..., heads, S, keys], and may be given
            together with `is_causal`. Blocks that it hides are skipped. An additive mask has a gradient of its own
            shape, which costs one more kernel.
        dropout_p: It follows torch's generator, so seeds, checkpointing and CUDA graphs work as they do for
            `torch.dropout`. Other weights are dropped than torch would drop.
        is_causal: A query sees the keys up to its own.
        scale: `D ** -0.5` by default.
        enable_gqa: Allows fewer key heads, each shared by consecutive query heads.
        softcap: Scores become `softcap * tanh(scores / softcap)` before they are masked.
        window: `(left, right)`, the keys seen on each side of a query's own, -1 being no bound. A single number is
            transformers' `sliding_window`, which hides the keys that are so many positions away or more.
        sinks: [heads]: a logit that joins each softmax, and has no value.
        bottom_right: Aligns the last query with the last key, as a KV cache needs, instead of the first with the first.
        mask_summary: From `summarize_mask`, for layers that share a 4-D mask.
        return_lse: Also returns each row's log-sum-exp, a natural logarithm in float32.

    Returns:
        The output, or `(output, lse)`. A 4-D output is stored as [B, S, heads, D], so the usual transpose and reshape
        copy nothing.

    At the edges of masking:

    - False or `-inf` hides a key even if its score is NaN or infinite.
    - An additive entry more than 60,000 below its row's largest counts as hidden.
    - A row that False or `-inf` hides wholly gives zeros, as in SDPA.
    - A row that a finite value such as `finfo.min` hides wholly attends to all keys, as in eager code.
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
    static_scales: Tensor | None = None,
) -> None:
    """Write keys and values into a KV cache, in place, quantising them to its format. It has no gradients.

    A token is not written if its position is negative or past the capacity, or if the table names a page that the cache
    does not have. So -1 serves as padding in both. Two tokens of one call must not have the same slot.

    Args:
        k, v: [B, key heads, T, D].
        k_cache, v_cache, block_table, k_scales, v_scales, format, static_scales: The fields of a `KVCache`.
        positions: [B, T], of each token; or [B] or a scalar tensor, of the first of T consecutive ones.
        counts: [B], to write only so many of each sequence's tokens.
    """
    cache = (k_cache, v_cache, positions, block_table, k_scales, v_scales, format, counts)
    _ops.kv_cache_append(k, v, *cache, static_scales)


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
    *,
    counts: Tensor | None = None,
    layout: str = "half",
    rotary_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    static_scales: Tensor | None = None,
) -> Tensor:
    """An optional RMS norm of each head of q and k, their RoPE, and the write of k and v to a cache, in one launch.

    The arguments that are not listed here are those of `kv_cache_append`. It has no gradients.

    Args:
        q: [B, heads, T, D].
        cos, sin, rotary_dim: As in `rope`.
        layout: "half" or "interleaved".
        q_norm_weight, k_norm_weight: [D]. Given one, those heads are normalised before they are rotated, with `eps` and
            the gain `weight_offset + weight`.

    Returns:
        The rotated q.
    """
    cache = (k_cache, v_cache, positions, block_table, k_scales, v_scales, format, counts)
    options = (layout, rotary_dim, q_norm_weight, k_norm_weight, eps, weight_offset)
    return _ops.rope_cache_append(q, k, v, cos, sin, *cache, *options, static_scales)


def moe_topk_softmax(
    gating_output: Tensor,
    topk: int,
    topk_weight: Tensor | None = None,
    topk_ids: Tensor | None = None,
    renormalize: bool = True,
) -> tuple[Tensor, Tensor]:
    """Softmax routing: each token's `topk` most probable experts. `moe_route` is the general router.

    Args:
        gating_output: [T, E] logits, for up to 4,096 experts.
        topk_weight, topk_ids: [T, topk]. Where they are given, the results are copied into them.
        renormalize: Divides the chosen probabilities by their sum.

    Returns:
        `(weights, ids)`, float32 and int32 [T, topk], best first. Ties go to the lower id.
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


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _merge_batch(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[0] == batch[0]:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
