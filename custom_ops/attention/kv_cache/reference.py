"""Cache writes and attention over a cache in plain torch."""

import itertools
import math

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.reference import flash_attention
from opweld.custom_ops.attention.kv_cache.codec_reference import decode, encode, hadamard
from opweld.custom_ops.layers.norm.reference import rms_norm
from opweld.custom_ops.layers.rope.reference import rope
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.flash import MAX_LENGTH
from opweld.fake_impls.kv_cache import CODECS, Codec, capacity_of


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
    batch, _, length, _ = k.shape
    tokens = torch.arange(length, device=k.device)
    if positions.dim() < 2:
        positions = positions.reshape(-1, 1) + tokens
    pages, slots, written = _locate(k_cache, block_table, positions.expand(batch, length))
    if counts is not None:
        written &= tokens < counts.reshape(-1, 1)
    (key_codec, value_codec), given = CODECS[format], (None, None) if static_scales is None else static_scales
    encoded = (
        *encode(k, key_codec, rotate=True, given=given[0]),
        *encode(v, value_codec, rotate=False, given=given[1]),
    )
    for target, rows in zip((k_cache, k_scales, v_cache, v_scales), encoded, strict=True):
        if target is not None and rows is not None:
            target[pages[written], :, slots[written]] = rows.transpose(1, 2)[written]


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
    counts: Tensor | None = None,
    layout: str = "half",
    rotary_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    static_scales: Tensor | None = None,
) -> Tensor:
    def norm_and_rope(x: Tensor, weight: Tensor | None) -> Tensor:
        normed = x if weight is None else rms_norm(x, weight, eps, weight_offset)
        return rope(normed, None, cos, sin, layout, rotary_dim)[0]

    cache = (k_cache, v_cache, positions, block_table, k_scales, v_scales)
    kv_cache_append(norm_and_rope(k, k_norm_weight), v, *cache, format, counts, static_scales)
    return norm_and_rope(q, q_norm_weight)


def cache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    scale: float | None = None,
    causal: bool = True,
    bottom_right: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
    q_lengths: Tensor | None = None,
    q_rope: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (batch, heads, q_len, _), capacity, wide = q.shape, capacity_of(k_cache, block_table), accumulator_dtype(q)

    def bound(vector: Tensor | None, default: int, most: int) -> Tensor:
        given = torch.tensor(default, device=q.device) if vector is None else vector
        return given.reshape(-1, 1, 1, 1).clamp(0, most)

    ends, query_counts = bound(lengths, capacity, capacity), bound(q_lengths, q_len, q_len)
    keys, queries = torch.arange(capacity, device=q.device), torch.arange(q_len, device=q.device)[:, None]
    pages, slots, mapped = _locate(k_cache, block_table, keys.expand(batch, capacity))
    filled = mapped[:, None, None] & (keys >= bound(starts, 0, capacity)) & (keys < ends)

    def gathered(cache: Tensor) -> Tensor:
        """[B, heads, capacity, D]. What lies outside the filled part may be anything, and becomes 0."""
        padded = torch.cat((cache, cache.new_zeros(1, *cache.shape[1:])))
        return padded[pages.where(filled[:, 0, 0], len(cache)), :, slots].transpose(1, 2)

    key_codec, value_codec = CODECS[format]
    k = gathered(decode(k_cache, k_scales, key_codec).to(q.dtype))
    v = gathered(decode(v_cache, v_scales, value_codec).to(q.dtype))
    if key_codec.rotates_keys:
        q = hadamard(q.to(wide)).to(q.dtype)
    if q_rope is not None and k_rope_cache is not None:
        q, k = torch.cat((q, q_rope), -1), torch.cat((k, gathered(k_rope_cache)), -1)

    ahead = keys - queries - (ends - query_counts if bottom_right else 0)
    visible = filled & (queries < query_counts)
    if window_left >= 0:
        visible = visible & (ahead >= -window_left)
    if causal or window_right >= 0:
        visible = visible & (ahead <= (0 if causal else window_right))
    bias = torch.zeros(batch, heads, q_len, capacity, dtype=wide, device=q.device)
    if alibi_slopes is not None:
        bias = bias - alibi_slopes.to(wide)[..., None, None] * ahead.abs()
    if mask is not None:
        bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask.to(wide)
    return flash_attention(q, k, v, bias.where(visible, -math.inf), sinks=sinks, scale=scale, softcap=softcap)[:2]


def rope_cache_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    layout: str = "half",
    rotary_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    lengths: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    bottom_right: bool = True,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    rotation = (layout, rotary_dim, q_norm_weight, k_norm_weight, eps, weight_offset)
    q = rope_cache_append(q, k, v, cos, sin, k_cache, v_cache, positions, None, None, None, "16-bit", None, *rotation)
    options = (scale, causal, bottom_right, window_left, window_right, softcap, sinks)
    return cache_attention(q, k_cache, v_cache, lengths, None, None, None, "16-bit", *options, None, mask, starts)[0]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    format: str = "16-bit",
    scale: float | None = None,
    window_left: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    (num_pages, _, page_size, _), (key_codec, value_codec) = k_cache.shape, CODECS[format]
    out = q.new_zeros(*q.shape[:2], v_cache.shape[3] * value_codec.codes_per_element)
    if key_codec.rotates_keys:
        q = hadamard(q.to(accumulator_dtype(q))).to(q.dtype)

    def gathered(cache: Tensor, scales: Tensor | None, codec: Codec, where: tuple[Tensor, slice, Tensor]) -> Tensor:
        return decode(cache[where], None if scales is None else scales[where], codec).to(q.dtype).transpose(0, 1)[None]

    rows = itertools.pairwise(cu_seqlens_q.clamp(0, len(q)).cummax(0).values.tolist())
    ends = lengths.clamp(0, MAX_LENGTH).tolist()
    for (start, stop), length, offset in zip(rows, ends, page_offsets.tolist(), strict=True):
        first_own = length - (stop - start)
        first = max(0, -offset * page_size, 0 if window_left < 0 else first_own - window_left)
        end = min(length, (len(pages) - offset) * page_size)
        if start == stop or first >= end:
            continue
        keys = torch.arange(first, end, device=q.device)
        homes = pages[offset + keys // page_size].long()
        exists = (homes >= 0) & (homes < num_pages)
        keys, where = keys[exists], (homes[exists], slice(None), keys[exists] % page_size)
        k, v = gathered(k_cache, k_scales, key_codec, where), gathered(v_cache, v_scales, value_codec, where)
        behind = torch.arange(first_own, length, device=q.device)[:, None] - keys
        visible = (behind >= 0) & (behind <= (MAX_LENGTH if window_left < 0 else window_left))
        queries = q[start:stop].transpose(0, 1)[None]
        attended = flash_attention(queries, k, v, visible[None, None], sinks=sinks, scale=scale, softcap=softcap)[0]
        out[start:stop] = attended[0].transpose(0, 1)
    return out


def merge_attention_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lses = torch.stack((lse_a, lse_b)).to(accumulator_dtype(out_a))
    weighted = torch.stack((out_a, out_b)) * lses.softmax(0)[..., None]
    return weighted.masked_fill((lses == -math.inf)[..., None], 0).sum(0).to(out_a.dtype), lses.logsumexp(0)


def _locate(cache: Tensor, block_table: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The page and the slot of each of [B, T] positions, and whether it has a place in the cache at all."""
    num_pages, _, page_size, _ = cache.shape
    inside = (positions >= 0) & (positions < capacity_of(cache, block_table))
    positions = positions.long().where(inside, 0)
    if block_table is None or block_table.numel() == 0:
        return torch.arange(len(positions), device=cache.device)[:, None].expand_as(positions), positions, inside
    pages = block_table.gather(1, positions // page_size).long()
    return pages, positions % page_size, inside & (pages >= 0) & (pages < num_pages)
