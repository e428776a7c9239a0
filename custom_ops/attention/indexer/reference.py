"""The lightning indexer and its quantiser in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opweld.custom_ops.attention.indexer import config
from opweld.custom_ops.attention.kv_cache import codec_reference
from opweld.custom_ops.attention.sparse.plan_reference import make_plan
from opweld.custom_ops.runtime.devices import device_info
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.indexer import CAUSAL
from opweld.fake_impls.paging import MAX_POSITIONS, capacity_of


def lightning_indexer(query: Tensor, key: Tensor, weights: Tensor, *layout: Any, **named: Any) -> Tensor:
    return quant_lightning_indexer(query, key, weights, None, None, *layout, **named)


def indexer_topk(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    k: int,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    wide, entries = accumulator_dtype(query), torch.arange(key.shape[1], device=key.device)
    qk = torch.einsum("bshd,bnd->bshn", query.to(wide), key.to(wide))
    scores = (qk.relu() * weights.to(wide)[..., None]).sum(2)
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(wide)
    if ends is not None:
        scores = scores.where(entries < ends[..., None], -torch.inf)
    ranked = scores
    if starts is not None:
        scores = scores.where(entries >= starts[..., None], -torch.inf)
        # Ties go to the lower key, but hidden keys that lie far ahead of a query's run come after all others.
        last = key.shape[1] if ends is None else ends.clamp(k, key.shape[1])
        first = starts.clamp(max=last - k).clamp(min=0) // config.ROW_ALIGNMENT * config.ROW_ALIGNMENT
        entries = (first[..., None] + entries) % max(key.shape[1], 1)
        ranked = scores.gather(2, entries)
    places = ranked.sort(descending=True, stable=True).indices[..., :k]
    best = entries.expand_as(scores).gather(2, places).sort().values
    return scores.gather(2, best), best.int()


def quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor | None,
    key_dequant_scale: Tensor | None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
    sparse_count: int = 2048,
    sparse_mode: int = CAUSAL,
    cmp_ratio: int = 1,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    capacity = capacity_of(key, block_table) if len(key) else 0
    if capacity == 0 or query.numel() == 0:
        return torch.full((*query.shape[:-2], 1, sparse_count), -1, dtype=torch.int32, device=query.device)
    sequence, index, q_len = _locate_queries(query, actual_seq_lengths_query)
    if actual_seq_lengths_key is None:
        length = q_len.clamp(min=min(capacity * cmp_ratio, MAX_POSITIONS))
    else:
        length = actual_seq_lengths_key.clamp(0, MAX_POSITIONS)[sequence]
    visible = (length - q_len + index + 1 if sparse_mode == CAUSAL else length) // cmp_ratio
    visible = (visible if cmp_counts is None else cmp_counts).where((index >= 0) & (index < q_len), 0)

    # Each varlen query is a batch of its own, with its sequence's keys.
    owner = sequence.flatten() if query.dim() == 3 else sequence[:, 0]
    pages = owner[:, None] if block_table is None else block_table[owner].long()
    exists = (pages >= 0) & (pages < len(key))
    pages, wide = pages.where(exists, 0), accumulator_dtype(weights)
    queries = values_of(query, wide).reshape(len(owner), -1, *query.shape[-2:])
    qk = torch.einsum("bshd,bnd->bshn", queries, values_of(key[pages], wide).flatten(1, 3))
    weights = weights.to(wide) if query_dequant_scale is None else weights.to(wide) * query_dequant_scale.to(wide)
    scores = (qk.relu() * weights.reshape(*queries.shape[:3], 1)).sum(2)
    if key_dequant_scale is not None:
        scores = scores * key_dequant_scale[pages].flatten(1)[:, None].to(wide)
    scores = scores.where(exists.repeat_interleave(key.shape[1], 1)[:, None], -torch.inf)
    return _best(scores.reshape(*query.shape[:-2], 1, capacity), visible[..., None, None], sparse_count)


def quant_lightning_indexer_metadata(
    actual_seq_lengths_key: Tensor, num_tokens: int, actual_seq_lengths_query: Tensor | None = None, cmp_ratio: int = 1
) -> Tensor:
    bounds = None if actual_seq_lengths_query is None else pad(actual_seq_lengths_query, (1, 0))
    num_items = config.planned_items(device_info(actual_seq_lengths_key.device), num_tokens)
    return make_plan(actual_seq_lengths_key, bounds, num_tokens, num_items, config.work_of(cmp_ratio))


def indexer_quantize(x: Tensor, dtype: torch.dtype, hadamard: bool = False) -> tuple[Tensor, Tensor]:
    return _encode(x, dtype, torch.float32, hadamard)


def indexer_compress_epilog(
    x: Tensor, key: Tensor, key_dequant_scale: Tensor, slot_mapping: Tensor, hadamard: bool = False
) -> None:
    codes, scales = _encode(x, key.dtype, key_dequant_scale.dtype, hadamard)
    is_written = (slot_mapping >= 0) & (slot_mapping < key.shape[0] * key.shape[1])
    slots = slot_mapping[is_written].long()
    pages, rows = slots // key.shape[1], slots % key.shape[1]
    key.view(torch.uint8)[pages, rows, 0] = codes.view(torch.uint8)[is_written]
    key_dequant_scale[pages, rows, 0] = scales[is_written]


def values_of(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes).to(dtype)


def _locate_queries(query: Tensor, query_lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's sequence, its number among that sequence's queries, and how many those are."""
    token = torch.arange(query.shape[-3], device=query.device)
    if query.dim() == 3 and query_lengths is not None:
        bounds = pad(query_lengths.long().clamp(0, MAX_POSITIONS), (1, 0))
        sequence = (token[:, None] >= bounds[1:-1]).sum(1)
        return sequence, token - bounds[sequence], bounds.diff()[sequence]
    sequence = torch.arange(len(query), device=query.device)[:, None]
    q_len = torch.full_like(sequence, len(token)) if query_lengths is None else query_lengths[:, None]
    return sequence, token, q_len.clamp(0, len(token))


def _best(scores: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """A score that is NaN ranks as minus infinity."""
    entries = scores.shape[-1]
    is_ranked = (torch.arange(entries, device=scores.device) < visible) & ~scores.isnan()
    best = scores.where(is_ranked, -torch.inf).sort(descending=True, stable=True).indices[..., :top_k].sort().values
    return pad(best.where(best < visible, -1), (0, top_k - best.shape[-1]), value=-1).int()


def _encode(x: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype, hadamard: bool) -> tuple[Tensor, Tensor]:
    """Codes come from the rounded scale. A row that is not finite has zeros, and a scale of NaN."""
    x = codec_reference.hadamard(x.float()) if hadamard else x.float()
    largest, amax = config.largest_code(dtype), x.abs().amax(-1)
    scales = (amax * (1 / largest)).clamp(*config.SCALE_RANGES[scale_dtype])
    scales = scales.where(amax.isfinite(), torch.nan).to(scale_dtype)
    scaled = (x * scales.float().reciprocal()[..., None]).where(amax.isfinite()[..., None], 0).clamp(-largest, largest)
    return scaled.round().to(dtype) if dtype == torch.int8 else scaled.to(torch.float8_e4m3fn).view(dtype), scales
