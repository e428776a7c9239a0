"""Attention in which one vector is both key and value for every head: DeepSeek-V4's, and MLA's latent form.

Queries are [B, S, heads, D], or [T, heads, D] with `cu_seqlens_q`. A cache is [pages, page size, 1, row]. Without a
block table, page `b` is the whole of sequence `b`. `seqused_kv` counts a sequence's tokens, this call's included, so
query i of S stands at position p = seqused_kv - S + i.
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, accumulator_dtype, empty
from opweld.fake_impls.paging import MOST_POSITIONS, PLAN_SIZE, check_paged, count_packed, empty_plan

MOST_CHANNELS, MOST_ROPE_CHANNELS = 512, 128

# A row of the FP8 cache: the last 64 of 512 channels in bfloat16, the others as e4m3, and an e8m0 scale for each 64.
FP8_CHANNELS, FP8_GROUP, FP8_ROW_BYTES = 512, 64, 640
FP8_CODES_AT, FP8_SCALES_AT = 128, 576
FP8_CACHE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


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
    """One softmax over a sliding window of `ori_kv` and all or the listed entries of `cmp_kv`.

    A query sees rows p - ori_win_left to p, less those that `ori_mask` [..., ori_win_left + 1] marks False, and the
    entries below (p + 1) // cmp_ratio, or below its number in `cmp_counts`.
    """
    checks = Checks("sparse_attn_sharedkv", q.device)
    batch = _check_queries(checks, q, cu_seqlens_q)
    checks.between("the head size", q.shape[-1], 1, MOST_CHANNELS)
    _check_caches(checks, batch, (q.dtype,), q.shape[-1], ori_kv, cmp_kv, ori_block_table, cmp_block_table)
    _check_selection(checks, q, cmp_kv, cmp_sparse_indices, sinks, metadata, ori_win_left, ori_mask, cmp_counts)
    _check_lengths(checks, batch, seqused_kv, cmp_ratio)
    return empty(q)


def kv_quant_sparse_attn_sharedkv(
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
    """sparse_attn_sharedkv over caches of the 640-byte FP8 rows that kv_compress_epilog writes."""
    checks = Checks("kv_quant_sparse_attn_sharedkv", q.device)
    batch = _check_queries(checks, q, cu_seqlens_q)
    checks.between("the head size", q.shape[-1], FP8_CHANNELS, FP8_CHANNELS)
    _check_caches(checks, batch, FP8_CACHE_DTYPES, FP8_ROW_BYTES, ori_kv, cmp_kv, ori_block_table, cmp_block_table)
    _check_selection(checks, q, cmp_kv, cmp_sparse_indices, sinks, metadata, ori_win_left, ori_mask, cmp_counts)
    _check_lengths(checks, batch, seqused_kv, cmp_ratio)
    return empty(q)


def kv_compress_epilog(x: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Quantise rows of 512 channels into an FP8 cache. A slot is `page * page size + row`; one outside is skipped."""
    checks = Checks("kv_compress_epilog", x.device)
    checks.tensor("x", x, shape=(*x.shape[:-1], FP8_CHANNELS))
    checks.tensor("kv_cache", kv_cache, FP8_CACHE_DTYPES, ("pages", "page size", 1, FP8_ROW_BYTES))
    checks.writable("kv_cache", kv_cache)
    checks.tensor("slot_mapping", slot_mapping, INDICES, x.shape[:-1])


def mla_decode(
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    softmax_scale: float,
    kv_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Latent attention of one token a sequence, [B, heads, D], over all its cache. Returns the log-sum-exp too."""
    checks = Checks("mla_decode", q_nope.device)
    checks.tensor("q_nope", q_nope, shape=("batch", "heads", "latent size"))
    batch, heads, size = q_nope.shape
    checks.tensor("q_rope", q_rope, (q_nope.dtype,), (batch, heads, "rotary size"))
    checks.between("the latent size", size, 1, MOST_CHANNELS)
    checks.between("the rotary size", q_rope.shape[2], 1, MOST_ROPE_CHANNELS)
    check_paged(checks, "kv_cache", kv_cache, "block_table", block_table, batch, (q_nope.dtype,), size)
    checks.tensor("pe_cache", pe_cache, (q_nope.dtype,), (*kv_cache.shape[:3], q_rope.shape[2]))
    checks.tensor("kv_seqlens", kv_seqlens, INDICES, (batch,))
    checks.tensor("metadata", metadata, (torch.int32,), (PLAN_SIZE,))
    return empty(q_nope), empty(q_nope, (batch, heads), accumulator_dtype(q_nope))


def sparse_attn_sharedkv_metadata(
    seqused_kv: Tensor,
    num_tokens: int,
    num_heads: int,
    cu_seqlens_q: Tensor | None = None,
    cmp_ratio: int = 1,
    cmp_topk: int | None = None,
    ori_win_left: int = 127,
) -> Tensor:
    """A plan that spreads the keys of `num_tokens` queries evenly. `cmp_topk` is None for all entries, 0 for none."""
    settings = (cu_seqlens_q, cmp_ratio, cmp_topk, ori_win_left)
    return _attention_plan("sparse_attn_sharedkv_metadata", seqused_kv, num_tokens, num_heads, *settings)


def kv_quant_sparse_attn_sharedkv_metadata(
    seqused_kv: Tensor,
    num_tokens: int,
    num_heads: int,
    cu_seqlens_q: Tensor | None = None,
    cmp_ratio: int = 1,
    cmp_topk: int | None = None,
    ori_win_left: int = 127,
) -> Tensor:
    """The plan for kv_quant_sparse_attn_sharedkv, with the arguments of sparse_attn_sharedkv_metadata."""
    settings = (cu_seqlens_q, cmp_ratio, cmp_topk, ori_win_left)
    return _attention_plan("kv_quant_sparse_attn_sharedkv_metadata", seqused_kv, num_tokens, num_heads, *settings)


def _check_queries(checks: Checks, q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Returns the number of sequences."""
    tokens = ("batch", "tokens") if cu_seqlens_q is None else ("packed tokens",)
    checks.tensor("q", q, shape=(*tokens, "heads", "head size"))
    return q.shape[0] if cu_seqlens_q is None else count_packed(checks, "cu_seqlens_q", cu_seqlens_q)


def _attention_plan(
    op: str,
    seqused_kv: Tensor,
    num_tokens: int,
    num_heads: int,
    cu_seqlens_q: Tensor | None,
    cmp_ratio: int,
    cmp_topk: int | None,
    ori_win_left: int,
) -> Tensor:
    checks = Checks(op, seqused_kv.device)
    plan = empty_plan(checks, "seqused_kv", seqused_kv, num_tokens, cu_seqlens_q is not None)
    checks.tensor("cu_seqlens_q", cu_seqlens_q, INDICES, (seqused_kv.shape[0] + 1,))
    checks.between("num_heads", num_heads, 1, MOST_POSITIONS)
    checks.between("cmp_ratio", cmp_ratio, 1, MOST_POSITIONS)
    checks.between("cmp_topk", cmp_topk or 0, 0, MOST_POSITIONS)
    checks.between("ori_win_left", ori_win_left, 0, MOST_POSITIONS)
    return plan


def _check_caches(
    checks: Checks,
    batch: int,
    dtypes: tuple[torch.dtype, ...],
    width: int,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    ori_block_table: Tensor | None,
    cmp_block_table: Tensor | None,
) -> None:
    check_paged(checks, "ori_kv", ori_kv, "ori_block_table", ori_block_table, batch, dtypes, width)
    if cmp_kv is not None:
        check_paged(checks, "cmp_kv", cmp_kv, "cmp_block_table", cmp_block_table, batch, dtypes, width)


def _check_selection(
    checks: Checks,
    q: Tensor,
    cmp_kv: Tensor | None,
    indices: Tensor | None,
    sinks: Tensor | None,
    metadata: Tensor | None,
    ori_win_left: int,
    ori_mask: Tensor | None,
    cmp_counts: Tensor | None,
) -> None:
    tokens = q.shape[:-2]
    if cmp_kv is None and indices is not None:
        raise checks.refuse("cmp_kv", None, "given along with cmp_sparse_indices")
    checks.tensor("cmp_sparse_indices", indices, INDICES, (*tokens, 1, "entries"))
    checks.tensor("sinks", sinks, shape=q.shape[-2:-1])
    checks.tensor("metadata", metadata, (torch.int32,), (PLAN_SIZE,))
    checks.between("ori_win_left", ori_win_left, 0, MOST_POSITIONS)
    checks.tensor("ori_mask", ori_mask, (torch.bool,), (*tokens, ori_win_left + 1))
    checks.tensor("cmp_counts", cmp_counts, INDICES, tokens)


def _check_lengths(checks: Checks, batch: int, seqused_kv: Tensor | None, cmp_ratio: int) -> None:
    checks.tensor("seqused_kv", seqused_kv, INDICES, (batch,))
    checks.between("cmp_ratio", cmp_ratio, 1, MOST_POSITIONS)
