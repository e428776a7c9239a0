"""Launches of the cache kernels."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.call import mask_argument, padded_width
from opweld.custom_ops.attention.kv_cache import append, attend, combine, config
from opweld.custom_ops.attention.kv_cache.arguments import by_slot, cache_arguments, window_size
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty
from opweld.fake_impls.kv_cache import capacity_of
from opweld.fake_impls.rope import rotated_channels

_ROTATION = ("tables", "q_weight", "k_weight", "eps", "weight_offset", "ROTARY_DIM", "TABLE_WIDTH", "INTERLEAVED")
_NO_QUERIES: dict[str, Any] = dict.fromkeys(("q_out", "q", *_ROTATION)) | {"NUM_HEADS": 0}
_NO_TOKEN: dict[str, Any] = dict.fromkeys(("k", "v", "positions", *_ROTATION))


def kv_cache_append(outputs: None, *arguments: Any) -> None:
    _append(_NO_QUERIES, *arguments)


def rope_cache_append(q_out: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> None:
    cache, rotation, static_scales = rest[:8], rest[8:-1], rest[-1]
    queries = {"q_out": strided(q_out), "q": strided(q), "NUM_HEADS": q.shape[1], **_rotation(q, cos, sin, *rotation)}
    _append(queries, k, v, *cache, static_scales)  # type: ignore[call-arg]


def _rotation(
    q: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str,
    rotary_dim: int | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    weight_offset: float,
) -> dict[str, Any]:
    return {
        "tables": (strided(cos, rank=3), strided(sin, rank=3)),
        "q_weight": contiguous(q_norm_weight),
        "k_weight": contiguous(k_norm_weight),
        "eps": eps,
        "weight_offset": weight_offset,
        "ROTARY_DIM": rotated_channels(q, rotary_dim, 0),
        "TABLE_WIDTH": cos.shape[-1],
        "INTERLEAVED": layout == "interleaved",
    }


def _append(
    queries: dict[str, Any],
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
    counts: Tensor | None,
    static_scales: Tensor | None,
) -> None:
    batch, kv_heads, length, _ = k.shape
    cache = _cache_arguments(k_cache, v_cache, block_table, k_scales, v_scales, format)
    width, consecutive = cache["CACHE"].width, positions.dim() < 2
    block_m = config.tokens_per_program(length, width)
    launch(
        append.append_tokens,
        batch * ceil_div(length, block_m) * (2 * kv_heads + queries["NUM_HEADS"]),
        k.device,
        k=strided(k),
        v=strided(v),
        positions=strided(positions[..., None] if consecutive else positions, rank=2),
        counts=strided(counts, rank=1),
        static_scales=contiguous(static_scales),
        length=length,
        CONSECUTIVE=consecutive,
        BLOCK_M=block_m,
        num_warps=1 if block_m == 1 else 4,
        **queries,
        **cache,
    )


def cache_attention(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
    scale: float | None,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    mask: Tensor | None,
    starts: Tensor | None,
    q_lengths: Tensor | None,
    q_rope: Tensor | None,
    k_rope_cache: Tensor | None,
    new_token: dict[str, Any] = _NO_TOKEN,
) -> None:
    (out, lse), (batch, heads, q_len, head_size), kv_heads = outputs, q.shape, k_cache.shape[1]
    if out.numel() == 0:
        return
    gpu, cache = device_info(q.device), _cache_arguments(k_cache, v_cache, block_table, k_scales, v_scales, format)
    rope_size = 0 if q_rope is None else q_rope.shape[3]
    scale = (head_size + rope_size) ** -0.5 if scale is None else scale
    window_left, window_right = window_size(window_left), 0 if causal else window_size(window_right)

    rows, width = q_len * heads // kv_heads, cache["CACHE"].width
    tiles = config.attention_tiles(gpu, q.dtype, rows, width, k_cache.dtype)
    programs = batch * kv_heads * ceil_div(rows, tiles.block_m)
    num_splits = config.num_splits_for(gpu, tiles, programs, min(cache["capacity"], window_left + q_len + window_right))
    results, sinks = split_kv_results(out, lse, num_splits), contiguous(sinks)
    launch(
        attend.split_kv_attention,
        programs * num_splits,
        q.device,
        q=strided(q),
        q_rope=strided(q_rope),
        rope_keys=None if k_rope_cache is None else (by_slot(k_rope_cache), None),
        lengths=strided(lengths, rank=1),
        starts=strided(starts, rank=1),
        q_lengths=strided(q_lengths, rank=1),
        mask=mask_argument(mask, cache["capacity"]),
        slopes=strided(alibi_slopes, rank=2),
        sinks=sinks,
        q_len=q_len,
        window_left=window_left,
        window_right=window_right,
        score_scale=softcap or scale,
        cap_scale=scale / softcap if softcap else None,
        NUM_HEADS=heads,
        ROPE_SIZE=rope_size,
        ROPE_SIZE_PADDED=padded_width(rope_size),
        BOTTOM_RIGHT=bottom_right,
        PREFETCHED_KEYS=config.PREFETCHED_KEYS if block_table is None and format == "16-bit" else 0,
        **new_token,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        PRECISION=dot_precision(q.dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.maxnreg,
        **results,
        **cache,
    )
    combine_splits(results, out, sinks)


def rope_cache_attention(out: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *rest: Any) -> None:
    (k_cache, v_cache, positions), rotation, (lengths, *options, mask, starts) = rest[:3], rest[3:9], rest[9:]
    if out.numel() == 0:  # There may be key heads all the same.
        rope_cache_append(out, q, k, v, cos, sin, *rest[:3], None, None, None, "16-bit", None, *rotation, None)
        return
    places = strided(positions[..., None] if positions.dim() < 2 else positions, rank=2)
    new_token = {"k": strided(k), "v": strided(v), "positions": places, **_rotation(q, cos, sin, *rotation)}
    outputs = out, empty(q, q.shape[:3], torch.float32)
    cache = k_cache, v_cache, lengths, None, None, None, "16-bit"
    cache_attention(outputs, q, *cache, *options, None, mask, starts, None, None, None, new_token)  # type: ignore[call-arg]


def split_kv_results(out: Tensor, lse: Tensor, num_splits: int) -> dict[str, Any]:
    """The arguments through which a split-KV kernel writes: [B, heads, T, D] and its `lse`, or else partial results."""
    is_split, rows = num_splits > 1, lse.numel()
    return {
        "out": strided(out),
        "lse": lse,
        "partial_out": empty(out, (rows, num_splits, out.shape[3]), torch.float32) if is_split else None,
        "partial_stats": empty(out, (rows, 2, num_splits), torch.float32) if is_split else None,
        "num_splits": num_splits,
    }


def combine_splits(results: dict[str, Any], out: Tensor, sinks: Tensor | None) -> None:
    """Fills `out` and its `lse` from `split_kv_results`, unless there is one split, which has done so itself."""
    if results["num_splits"] == 1:
        return
    batch, heads, q_len, size = out.shape
    block_splits = power_of_two_above(results["num_splits"], least=8)
    block_d = min(padded_width(size), 2048 // block_splits)
    launch(
        combine.combine_splits,
        batch * heads * q_len * ceil_div(size, block_d),
        out.device,
        sinks=sinks,
        q_len=q_len,
        NUM_HEADS=heads,
        VALUE_SIZE=size,
        BLOCK_SPLITS=block_splits,
        BLOCK_D=block_d,
        **results,
        **pdl_options(device_info(out.device)),
    )


def merge_attention_states(
    outputs: tuple[Tensor, Tensor], out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> None:
    batch, heads, q_len, size = out_a.shape
    block_m = config.tokens_per_program(q_len, padded_width(size))
    launch(
        combine.merge_states,
        batch * heads * ceil_div(q_len, block_m),
        out_a.device,
        out=strided(outputs[0]),
        lse=strided(outputs[1]),
        out_a=strided(out_a),
        lse_a=strided(lse_a),
        out_b=strided(out_b),
        lse_b=strided(lse_b),
        num_heads=heads,
        q_len=q_len,
        SIZE=size,
        SIZE_PADDED=padded_width(size),
        BLOCK_M=block_m,
        num_warps=1 if block_m == 1 else 4,
    )


def _cache_arguments(
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
) -> dict[str, Any]:
    return cache_arguments(k_cache, v_cache, k_scales, v_scales, format, is_paged=block_table is not None) | {
        "table": strided(block_table),
        "capacity": capacity_of(k_cache, block_table),
        "NUM_KV_HEADS": k_cache.shape[1],
        **pdl_options(device_info(k_cache.device)),
    }
