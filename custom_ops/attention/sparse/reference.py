"""Attention over keys that are also the values, in plain torch: each query gathers its own keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.sparse import config, fp8_reference, visible_rows
from opweld.custom_ops.attention.sparse.plan_reference import make_plan
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.paging import capacity_of


def sparse_attn_sharedkv(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float | None = None,
    cmp_ratio: int = 1,
    ori_win_left: int = 127,
    ori_mask: Tensor | None = None,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """The caches may hold FP8 rows."""
    queries, caches = q.flatten(0, -3), (ori_kv, cmp_kv, cmp_sparse_indices, ori_block_table, cmp_block_table)
    parts = visible_rows.window_and_entries(
        len(queries), *caches, cu_seqlens_q, seqused_kv, cmp_ratio, ori_win_left, ori_mask, cmp_counts
    )
    rows, seen = zip(*(gather_rows(*part) for part in parts), strict=True)
    keys, visible = torch.cat([_decoded(each, q) for each in rows], 1), torch.cat(seen, 1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    return _attend(queries, keys, keys, visible, scale, sinks)[0].reshape(q.shape)


def mla_decode(
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    softmax_scale: float,
    kv_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
    kv_starts: Tensor | None = None,
    mask: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sequences = torch.arange(len(q_nope), device=q_nope.device)[:, None]
    rows = torch.arange(capacity_of(kv_cache, block_table), device=q_nope.device).expand(len(q_nope), -1)
    wanted = rows >= 0 if kv_seqlens is None else rows < kv_seqlens[:, None]
    if kv_starts is not None:
        wanted = wanted & (rows >= kv_starts[:, None])
    if mask is not None:
        wanted = wanted & mask
    if cache_batch_idx is not None:
        named = cache_batch_idx[:, None]
        exists = (named >= 0) & (named < len(kv_cache if block_table is None else block_table))
        sequences, wanted = named * exists, wanted & exists
    latents, visible = gather_rows(kv_cache, block_table, sequences, rows, wanted)
    keys = torch.cat([latents, gather_rows(pe_cache, block_table, sequences, rows, wanted)[0]], 2)
    return _attend(torch.cat([q_nope, q_rope], 2), keys, latents, visible, softmax_scale, None)


def sparse_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    indices: Tensor,
    softmax_scale: float,
    block_table: Tensor | None = None,
) -> Tensor:
    latents, visible = gather_rows(*visible_rows.listed(kv_cache, block_table, indices))
    keys = torch.cat([latents, gather_rows(*visible_rows.listed(pe_cache, block_table, indices))[0]], 2)
    queries = torch.cat([q_nope, q_rope], 3).flatten(0, 1)
    return _attend(queries, keys, latents, visible, softmax_scale, None)[0].reshape(q_nope.shape)


def sparse_attn_backward(
    grad_out: Tensor, q: Tensor, kv: Tensor, slots: Tensor, sinks: Tensor | None, scale: float
) -> tuple[Tensor | None, ...]:
    def forward(q: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
        keys, visible = gather_rows(kv[None, :, None], None, slots.new_zeros(()), slots, slots >= 0)
        return _attend(q, keys, keys[..., : grad_out.shape[2]], visible, scale, sinks)[0]

    return reference_gradients(forward, (q, kv, sinks), (grad_out,))


def attention_metadata(
    seqused_kv: Tensor,
    num_tokens: int,
    num_heads: int,
    cu_seqlens_q: Tensor | None = None,
    cmp_ratio: int = 1,
    cmp_topk: int | None = None,
    ori_win_left: int = 127,
) -> Tensor:
    num_items = config.planned_items(device_info(seqused_kv.device), num_tokens, num_heads)
    return make_plan(seqused_kv, cu_seqlens_q, num_tokens, num_items, config.work_of(cmp_ratio, cmp_topk, ori_win_left))


def gather_rows(
    cache: Tensor, table: Tensor | None, sequences: Tensor, rows: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Rows of each sequence, and which of the wanted ones exist. The others are zeros."""
    cache = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    present = wanted & (rows >= 0) & (rows < capacity_of(cache, table))
    if cache.numel() == 0 or (table is not None and table.numel() == 0):
        return cache.new_zeros(*rows.shape, cache.shape[3]), torch.zeros_like(present)
    pages, rows = sequences, rows * present
    if table is not None:
        pages = table[sequences, rows // cache.shape[1]]
        present = present & (pages >= 0) & (pages < len(cache))
    return torch.where(present[..., None], cache[pages * present, rows % cache.shape[1], 0], 0), present


def _decoded(rows: Tensor, q: Tensor) -> Tensor:
    return fp8_reference.narrowed(fp8_reference.decode(rows), q.dtype) if rows.dtype == torch.uint8 else rows


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    scores = torch.where(visible[:, None], (queries @ keys.mT).to(accumulator_dtype(queries)) * scale, -torch.inf)
    logits = F.pad(scores, (0, 1), value=-torch.inf)
    if sinks is not None:
        logits[..., -1] = sinks
    lse = logits.logsumexp(2, keepdim=True)
    # A softmax is more exact than the exponentials of the scores less their log-sum-exp. That of a row which sees
    # nothing would be NaN, and so would its gradient.
    is_blind = lse == -torch.inf
    p = torch.where(is_blind, 0, logits.masked_fill(is_blind, 0).softmax(2)[..., :-1])
    return p.to(values.dtype) @ values, lse[..., 0]
