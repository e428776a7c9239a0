"""Attention in which one vector is both key and value for every head: DeepSeek-V4's, and MLA's latent form."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, empty
from opweld.fake_impls.paging import MAX_POSITIONS, PLAN_SIZE, capacity_of, check_paged, count_packed, empty_plan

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
    """DeepSeek-V4's attention: one softmax over a sliding window of `ori_kv` and the chosen entries of `cmp_kv`.

    A cache's row is both key and value, for every head. Rows on a page that the cache does not have are hidden, and a
    query that sees nothing gives zeros. Backward takes about 512 MiB of scratch memory.

    Args:
        q: [B, S, heads, D], or [T, heads, D] with `cu_seqlens_q`, with D up to 512. The result has its shape.
        ori_kv: [pages, page size, 1, D]. The query at position p sees rows `p - ori_win_left` to p.
        cmp_kv: Compressed entries, laid out likewise. It also sees those below `(p + 1) // cmp_ratio`.
        cmp_sparse_indices: [B, S, 1, entries] or [T, 1, entries], as from `lightning_indexer`. Of those entries, a
            query sees only the listed ones. Any other number is padding, and an entry listed twice counts twice.
        ori_block_table, cmp_block_table: [B, pages of a sequence]. Without one, page b is the whole of sequence b.
        cu_seqlens_q: [B + 1]: the bounds of varlen queries.
        seqused_kv: [B]: each sequence's uncompressed tokens, up to 2^30, this call's included. So query i of S stands
            at `p = seqused_kv - S + i`. By default it is the capacity of `ori_kv`.
        sinks: [heads]: a logit that joins each softmax, and has no value.
        metadata: A plan from `sparse_attn_sharedkv_metadata`.
        softmax_scale: `D ** -0.5` by default.
        ori_mask: Boolean [B, S, ori_win_left + 1] or [T, ori_win_left + 1]. False hides a row of the window.
        cmp_counts: [B, S] or [T]: each query's number of entries, in place of `(p + 1) // cmp_ratio`.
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
    """`sparse_attn_sharedkv` over FP8 caches, which `kv_compress_epilog` writes. It has no gradients.

    A float16 value that was rounded up to 65,536 on its way into the cache is read as 65,504.

    Args:
        q: Heads of exactly 512 channels.
        ori_kv, cmp_kv: [pages, page size, 1, 640], in `torch.uint8` or `torch.float8_e4m3fn`.
        metadata: A plan from `kv_quant_sparse_attn_sharedkv_metadata`.
    """
    checks = Checks("kv_quant_sparse_attn_sharedkv", q.device)
    batch = _check_queries(checks, q, cu_seqlens_q)
    checks.between("the head size", q.shape[-1], FP8_CHANNELS, FP8_CHANNELS)
    _check_caches(checks, batch, FP8_CACHE_DTYPES, FP8_ROW_BYTES, ori_kv, cmp_kv, ori_block_table, cmp_block_table)
    _check_selection(checks, q, cmp_kv, cmp_sparse_indices, sinks, metadata, ori_win_left, ori_mask, cmp_counts)
    _check_lengths(checks, batch, seqused_kv, cmp_ratio)
    return empty(q)


def kv_compress_epilog(x: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """Quantise rows of 512 channels into the FP8 cache of `kv_quant_sparse_attn_sharedkv`, in place.

    The last 64 channels are kept in bfloat16. The others become e4m3, with a power of two as the scale of each 64.

    Args:
        x: [..., 512].
        kv_cache: [pages, page size, 1, 640], in `torch.uint8` or `torch.float8_e4m3fn`.
        slot_mapping: [...]: each row's `page * page size + row`. A slot outside the cache is skipped.
    """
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
    kv_starts: Tensor | None = None,
    mask: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Multi-head latent attention (MLA) from B tokens, each to its sequence's latent cache. It has no gradients.

    Hidden positions may hold anything, NaN included. A token that sees nothing gives zeros.

    Args:
        q_nope: [B, heads, latent size], with the keys' up-projection absorbed, for a latent size up to 512.
        q_rope: [B, heads, rotary size], for a rotary size up to 128.
        kv_cache, pe_cache: [pages, page size, 1, latent size], whose rows are keys and values, and
            [pages, page size, 1, rotary size].
        softmax_scale: The factor of the scores.
        kv_seqlens: [B]: the filled positions; all by default.
        block_table: [B, pages of a sequence]. Without one, page b is the whole of sequence b.
        metadata: A plan from `sparse_attn_sharedkv_metadata`.
        kv_starts: [B]: the first position that is read, as after padding on the left.
        mask: Boolean [B, capacity], where True is seen. `visible_range` finds the bounds that shorten the read.
        cache_batch_idx: [B]: each token's sequence, so that several may read one. The cache or its block table then has
            any number of sequences. By default token b has sequence b.

    Returns:
        `(output, lse)`: [B, heads, latent size], and the log-sum-exp in float32 [B, heads]. With an axis for the one
        query, `merge_attention_states` takes them.
    """
    checks = Checks("mla_decode", q_nope.device)
    checks.tensor("q_nope", q_nope, shape=("batch", "heads", "latent size"))
    batch, heads, size = q_nope.shape
    checks.tensor("q_rope", q_rope, (q_nope.dtype,), (batch, heads, "rotary size"))
    checks.between("the latent size", size, 1, MOST_CHANNELS)
    checks.between("the rotary size", q_rope.shape[2], 1, MOST_ROPE_CHANNELS)
    sequences = batch if cache_batch_idx is None else "sequences"
    check_paged(checks, "kv_cache", kv_cache, "block_table", block_table, sequences, (q_nope.dtype,), size)
    checks.tensor("pe_cache", pe_cache, (q_nope.dtype,), (*kv_cache.shape[:3], q_rope.shape[2]))
    for name, vector in (("kv_seqlens", kv_seqlens), ("kv_starts", kv_starts), ("cache_batch_idx", cache_batch_idx)):
        checks.tensor(name, vector, INDICES, (batch,))
    checks.tensor("mask", mask, (torch.bool,), (batch, capacity_of(kv_cache, block_table)))
    checks.tensor("metadata", metadata, (torch.int32,), (PLAN_SIZE,))
    return empty(q_nope), empty(q_nope, (batch, heads), accumulator_dtype(q_nope))


def sparse_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    indices: Tensor,
    softmax_scale: float,
    block_table: Tensor | None = None,
) -> Tensor:
    """DeepSeek-V3.2's attention: multi-head latent attention from each token to the rows that are listed for it.

    A query that sees nothing gives zeros. Backward takes about 512 MiB of scratch memory.

    Args:
        q_nope: [B, S, heads, latent size], with the keys' up-projection absorbed, for a latent size up to 512. The
            result has its shape.
        q_rope: [B, S, heads, rotary size], for a rotary size up to 256.
        kv_cache, pe_cache, softmax_scale, block_table: As in `mla_decode`.
        indices: [B, S, 1, rows], as from `lightning_indexer`. A number outside the cache is padding, and a row that is
            listed twice counts twice.
    """
    checks = Checks("sparse_mla", q_nope.device)
    checks.tensor("q_nope", q_nope, shape=("batch", "tokens", "heads", "latent size"))
    batch, tokens, heads, size = q_nope.shape
    checks.tensor("q_rope", q_rope, (q_nope.dtype,), (batch, tokens, heads, "rotary size"))
    checks.between("the latent size", size, 1, MOST_CHANNELS)
    checks.between("the rotary size", q_rope.shape[3], 1, 2 * MOST_ROPE_CHANNELS)
    check_paged(checks, "kv_cache", kv_cache, "block_table", block_table, batch, (q_nope.dtype,), size)
    checks.tensor("pe_cache", pe_cache, (q_nope.dtype,), (*kv_cache.shape[:3], q_rope.shape[3]))
    checks.tensor("indices", indices, INDICES, (batch, tokens, 1, "rows"))
    return empty(q_nope)


def sparse_attn_backward(
    grad_out: Tensor, q: Tensor, kv: Tensor, slots: Tensor, sinks: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients for q, kv and the sinks, of attention from each token to its `slots` among the rows of `kv`.

    A row is a key, and its first channels are also its value. A slot outside `kv` is padding.
    """
    checks = Checks("sparse_attn_backward", q.device)
    checks.tensor("q", q, shape=("tokens", "heads", "head size"))
    checks.tensor("grad_out", grad_out, (q.dtype,), (*q.shape[:2], "value size"))
    checks.between("the value size", grad_out.shape[2], 1, q.shape[2])
    checks.tensor("kv", kv, (q.dtype,), ("rows", q.shape[2]))
    checks.between("the number of rows", kv.shape[0], 0, 2**31 - 2)
    checks.tensor("slots", slots, INDICES, (q.shape[0], "slots"))
    checks.tensor("sinks", sinks, shape=q.shape[1:2])
    return empty(q), empty(kv), absent(q) if sinks is None else empty(sinks)


def sparse_attn_sharedkv_metadata(
    seqused_kv: Tensor,
    num_tokens: int,
    num_heads: int,
    cu_seqlens_q: Tensor | None = None,
    cmp_ratio: int = 1,
    cmp_topk: int | None = None,
    ori_win_left: int = 127,
) -> Tensor:
    """A split-KV plan for a ragged decode batch, which cuts each query's keys into splits of equal work.

    Without one, the longest sequence keeps a few SMs busy while the others idle. A plan changes a result by rounding at
    most, even if it was made for other lengths. It has no effect with more than 384 queries.

    Args:
        seqused_kv, cu_seqlens_q, cmp_ratio, ori_win_left: As in `sparse_attn_sharedkv`.
        num_tokens, num_heads: The queries of the whole batch, and their heads.
        cmp_topk: The number of listed entries: None for all, and 0 for none.

    Returns:
        The attention's `metadata`, int32 [1024], made on the device. It serves all layers of the same sizes. Do not
        store it.
    """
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
    """The plan for `kv_quant_sparse_attn_sharedkv`, with the arguments of `sparse_attn_sharedkv_metadata`."""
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
    checks.between("num_heads", num_heads, 1, MAX_POSITIONS)
    checks.between("cmp_ratio", cmp_ratio, 1, MAX_POSITIONS)
    checks.between("cmp_topk", cmp_topk or 0, 0, MAX_POSITIONS)
    checks.between("ori_win_left", ori_win_left, 0, MAX_POSITIONS)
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
    checks.between("ori_win_left", ori_win_left, 0, MAX_POSITIONS)
    checks.tensor("ori_mask", ori_mask, (torch.bool,), (*tokens, ori_win_left + 1))
    checks.tensor("cmp_counts", cmp_counts, INDICES, tokens)


def _check_lengths(checks: Checks, batch: int, seqused_kv: Tensor | None, cmp_ratio: int) -> None:
    checks.tensor("seqused_kv", seqused_kv, INDICES, (batch,))
    checks.between("cmp_ratio", cmp_ratio, 1, MAX_POSITIONS)
