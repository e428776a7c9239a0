"""The steps of MLA over a paged latent cache. Keys are expanded only where many queries read them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.ops import varlen_attention
from opweld.custom_ops.attention.kv_cache.paged.config import Tiling
from opweld.custom_ops.attention.sparse import launchers as sparse
from opweld.custom_ops.attention.sparse.plan import MAX_TOKENS
from opweld.custom_ops.attention.typhoon import config, paged_plan
from opweld.custom_ops.attention.typhoon.launchers import attend_to_prefix, merge, project
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty
from opweld.fake_impls.flash import MAX_LENGTH
from opweld.fake_impls.paging import MAX_POSITIONS, PLAN_SIZE

_SEQUENCES_AT_ONCE, _KEYS_AT_ONCE = 128, 16

Bounds = tuple[Tensor, ...]
"""As `plan_sequence` writes them."""


class _Layer(NamedTuple):
    kv_cache: Tensor
    pe_cache: Tensor
    wkv_b1: Tensor
    wkv_b2: Tensor
    pages: Tensor


def paged_mla(
    out: Tensor,
    q: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    softmax_scale: float,
    max_expanded: int,
    min_expanded_queries: int,
    prefix_pages: int,
) -> None:
    if out.numel() == 0:
        return
    layer = _Layer(kv_cache, pe_cache, wkv_b1, wkv_b2, pages.contiguous())
    tokens, sequences, page_size = len(q), len(lengths), kv_cache.shape[2]
    prefix_pages = min(prefix_pages, len(pages), MAX_LENGTH // page_size) if sequences else 0
    expands = max_expanded > 0 and sequences > 0 and tokens >= min_expanded_queries
    spans = tuple(empty(q, (tokens,), torch.int32) for _ in range(4))
    bounds = tuple(empty(q, (sequences + 1,), torch.int32) for _ in range(3)) if expands else None
    is_expanded, lacks_prefix = (empty(q, (tokens,), torch.bool) if used else None for used in (expands, prefix_pages))
    launch(
        paged_plan.plan_sequence,
        sequences + 1,
        q.device,
        spans=spans,
        bounds=bounds,
        is_expanded=is_expanded,
        lacks_prefix=lacks_prefix,
        cu_seqlens_q=contiguous(cu_seqlens_q),
        lengths=contiguous(lengths),
        pages=layer.pages,
        page_offsets=contiguous(page_offsets),
        num_seqs=sequences,
        num_tokens=tokens,
        num_listed=len(pages),
        longest_decode=max(min(min_expanded_queries, tokens) - 1, 0),
        num_pages=len(kv_cache),
        max_expanded=max_expanded,
        prefix_pages=prefix_pages,
        TILING=Tiling(1, 1, page_size, 1, 1, _SEQUENCES_AT_ONCE),
        **pdl_options(device_info(q.device)),
    )
    lse = _attend_to_latents(out, q, layer, spans, softmax_scale, sequences)

    if lacks_prefix is not None:
        rows = slice(sequences)
        for heads, k, v in _expanded(layer, None, prefix_pages * page_size):
            shared, shared_lse = attend_to_prefix(q[rows, heads], k, v, None, softmax_scale)
            shared_lse.masked_fill_(lacks_prefix[rows, None], -torch.inf)
            merge(out[rows, heads], (shared, shared_lse), (out[rows, heads], lse[rows, heads]))
    if bounds is not None and is_expanded is not None:
        for heads, k, v in _expanded(layer, bounds, max_expanded):
            by_head = (x.transpose(0, 1) for x in (q[:, heads], k, v))
            attended = varlen_attention(*by_head, *bounds[:2], softmax_scale, True, True)[0].transpose(0, 1)
            torch.where(is_expanded[:, None, None], attended, out[:, heads], out=out[:, heads])


def _attend_to_latents(
    out: Tensor, q: Tensor, layer: _Layer, spans: tuple[Tensor, ...], scale: float, sequences: int
) -> Tensor:
    """Returns the log-sum-exp."""
    (tokens, heads, _), (_, plain_size, latent_size) = q.shape, layer.wkv_b1.shape
    absorbed = project(empty(q, (tokens, heads, latent_size)), q[..., :plain_size], layer.wkv_b1)
    attended, lse = empty(absorbed), empty(q, (tokens, heads), torch.float32)
    caches = layer.kv_cache.transpose(1, 2), layer.pe_cache.transpose(1, 2)
    for rows in config.rows_of_launches(tokens, sequences):
        offsets, starts, ends, counts = (span[rows] for span in spans)
        plan = empty(q, (PLAN_SIZE,), torch.int32) if 1 < len(counts) <= MAX_TOKENS else None
        if plan is not None:
            sparse.attention_metadata(plan, counts, len(counts), heads, None, 1, 0, MAX_POSITIONS)
        queries, places = (absorbed[rows], q[rows, :, plain_size:]), (ends, layer.pages, plan, starts, None, offsets)
        sparse.mla_decode((attended[rows], lse[rows]), *queries, *caches, scale, *places)
    project(out, attended, layer.wkv_b2.mT)
    return lse


def _expanded(layer: _Layer, bounds: Bounds | None, rows: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some heads at a time, with their keys and values [rows, heads, D]. The next ones overwrite them."""
    latents, rotary = (_gathered(cache, layer.pages, bounds, rows) for cache in (layer.kv_cache, layer.pe_cache))
    heads, plain_size, _ = layer.wkv_b1.shape
    at_once = config.heads_at_once(heads, rows)
    keys = empty(latents, (rows, at_once, plain_size + rotary.shape[1]))
    values = empty(latents, (rows, at_once, layer.wkv_b2.shape[1]))
    keys[..., plain_size:] = rotary[:, None]
    for first in range(0, heads, at_once):
        group, count = slice(first, first + at_once), min(at_once, heads - first)
        for target, weights in ((keys[..., :plain_size], layer.wkv_b1), (values, layer.wkv_b2)):
            project(target[:, :count], latents[:, None].expand(-1, count, -1), weights[group].mT)
        yield group, keys[:, :count], values[:, :count]


def _gathered(cache: Tensor, pages: Tensor, bounds: Bounds | None, rows: int) -> Tensor:
    num_pages, _, page_size, size = cache.shape
    out = empty(cache, (rows, size))
    launch(
        paged_plan.gather_keys,
        ceil_div(rows, _KEYS_AT_ONCE),
        cache.device,
        out=out,
        cache=strided(cache),
        pages=pages,
        bounds=bounds,
        num_rows=rows,
        num_seqs=0 if bounds is None else len(bounds[0]) - 1,
        num_pages=num_pages,
        PAGE_SIZE=page_size,
        SIZE=size,
        SIZE_PADDED=power_of_two_above(size),
        BLOCK_N=_KEYS_AT_ONCE,
    )
    return out
