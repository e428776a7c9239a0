"""DeepSeek's lightning indexer, which chooses the compressed entries that each query attends to."""

from collections.abc import Collection

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, accumulator_dtype, broadcasts, empty
from opweld.fake_impls.paging import MAX_POSITIONS, PLAN_SIZE, check_paged, empty_plan
from opweld.fake_impls.sparse import MOST_CHANNELS

MOST_SELECTED, MOST_ROTATED_CHANNELS = 2048, 256
CAUSAL, UNMASKED = 3, 0
CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.uint8)
"""uint8 stands for the bytes of e4m3."""


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    cmp_ratio: int = 1,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """DeepSeek's indexer: for each query, the entries with the highest sum over heads of `weights * relu(q . k)`.

    The top-k is exact. Ties go to the lower entry, and NaN ranks last. Queries are scored in chunks, in about 256 MiB
    of scratch memory.

    Args:
        query: [B, S, heads, D], or varlen [T, heads, D], with D up to 512.
        key: [pages, page size, 1, D].
        weights: Shaped as the query, less D.
        actual_seq_lengths_query: [B]: the running totals of varlen queries, or else how many of a sequence's S are
            real.
        actual_seq_lengths_key: [B]: each sequence's number L of uncompressed tokens, this call's included. So query i
            of its Lq stands at `p = L - Lq + i`. By default L is the larger of Lq and what the keys can hold.
        block_table: [B, pages of a sequence]. Without one, page b is the whole of sequence b.
        metadata: A plan from `quant_lightning_indexer_metadata`.
        sparse_count: The entries to choose, up to 2,048.
        sparse_mode, cmp_ratio: A query sees `(p + 1) // cmp_ratio` entries in mode 3, and `L // cmp_ratio` in mode 0.
        cmp_counts: [B, S] or [T]: the number of entries that each query sees instead.

    Returns:
        int32 [B, S, 1, sparse_count] or [T, 1, sparse_count]: the chosen entries in ascending order, and then -1.
    """
    checks = Checks("lightning_indexer", query.device)
    batch = _check_operands(checks, FLOATS, query, key, weights, actual_seq_lengths_query, block_table)
    checks.tensor("actual_seq_lengths_key", actual_seq_lengths_key, INDICES, (batch,))
    return _selection(checks, query, metadata, sparse_count, sparse_mode, cmp_ratio, cmp_counts)


def indexer_topk(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    k: int,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`torch.topk(scores, k, sorted=False)` of `lightning_indexer`'s scores, under any mask. It has no gradients.

    A hidden key scores minus infinity, and some are chosen where fewer than `k` are visible. NaN ranks first, as in
    torch. Queries are scored in chunks, in about 256 MiB of scratch memory.

    Args:
        query, key, weights: [B, S, heads, D], [B, keys, D] and [B, S, heads], with D up to 512.
        k: The keys to choose: up to 2,048, and no more than there are.
        starts, ends: [B, S]. A query sees the keys from its start to just before its end, and no other is scored.
        mask: Boolean, where True is seen, or additive. It is 3-D, and broadcasts to [B, S, keys].

    Returns:
        `(scores, indices)`: float32 and int32 [B, S, k], in ascending order of the indices.
    """
    checks = Checks("indexer_topk", query.device)
    checks.tensor("query", query, shape=("batch", "tokens", "heads", "head size"))
    *tokens, heads, size = query.shape
    checks.between("the number of heads", heads, 1, MAX_POSITIONS)
    checks.between("the head size", size, 1, MOST_CHANNELS)
    checks.tensor("key", key, (query.dtype,), (tokens[0], "keys", size))
    checks.between("the number of keys", key.shape[1], 0, MAX_POSITIONS)
    checks.tensor("weights", weights, shape=query.shape[:-1])
    checks.between("k", k, 0, MOST_SELECTED)
    checks.between("k", k, 0, key.shape[1])
    checks.tensor("starts", starts, INDICES, tokens)
    checks.tensor("ends", ends, INDICES, tokens)
    checks.tensor("mask", mask, (torch.bool, *FLOATS), ("batch", "tokens", "keys"))
    if mask is not None and not broadcasts(mask.shape, scores := [*tokens, key.shape[1]]):
        raise checks.refuse("mask", f"of shape {list(mask.shape)}", f"one that broadcasts to {scores}")
    return empty(query, (*tokens, k), accumulator_dtype(query)), empty(query, (*tokens, k), torch.int32)


def quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    cmp_ratio: int = 1,
    cmp_counts: Tensor | None = None,
) -> Tensor:
    """`lightning_indexer` on int8 or FP8 queries and keys, with a scale for each row.

    Args:
        query, key: Codes of one dtype, from `indexer_quantize` and `indexer_compress_epilog`. `torch.uint8` stands for
            the bytes of e4m3.
        query_dequant_scale, key_dequant_scale: Shaped as the query and the key, less their last dimension.
    """
    checks = Checks("quant_lightning_indexer", query.device)
    batch = _check_operands(checks, CODE_DTYPES, query, key, weights, actual_seq_lengths_query, block_table)
    checks.tensor("query_dequant_scale", query_dequant_scale, shape=query.shape[:-1])
    checks.tensor("key_dequant_scale", key_dequant_scale, shape=key.shape[:-1])
    checks.tensor("actual_seq_lengths_key", actual_seq_lengths_key, INDICES, (batch,))
    return _selection(checks, query, metadata, sparse_count, sparse_mode, cmp_ratio, cmp_counts)


def quant_lightning_indexer_metadata(
    actual_seq_lengths_key: Tensor, num_tokens: int, actual_seq_lengths_query: Tensor | None = None, cmp_ratio: int = 1
) -> Tensor:
    """A plan that shares out the indexer's scoring evenly, for a ragged decode batch of `num_tokens` queries.

    The other arguments are those of `lightning_indexer`. Give `actual_seq_lengths_query` only for varlen queries.

    Returns:
        The indexer's `metadata`, which is kept and used as that of `sparse_attn_sharedkv_metadata` is.
    """
    lengths, totals = actual_seq_lengths_key, actual_seq_lengths_query
    checks = Checks("quant_lightning_indexer_metadata", lengths.device)
    plan = empty_plan(checks, "actual_seq_lengths_key", lengths, num_tokens, totals is not None)
    checks.tensor("actual_seq_lengths_query", totals, INDICES, lengths.shape)
    checks.between("cmp_ratio", cmp_ratio, 1, MAX_POSITIONS)
    return plan


def indexer_quantize(x: Tensor, dtype: torch.dtype, hadamard: bool = False) -> tuple[Tensor, Tensor]:
    """Quantise rows for `quant_lightning_indexer`, with a scale for each. It has no gradients.

    Args:
        x: [..., D], with D up to 512.
        dtype: `torch.int8`, `torch.float8_e4m3fn`, or `torch.uint8` for the bytes of e4m3.
        hadamard: Applies an orthonormal Hadamard transform first. D must then be a power of two up to 256.

    Returns:
        `(codes, scales)`: [..., D] in `dtype`, and float32 [...].
    """
    checks = _check_rows("indexer_quantize", x, hadamard)
    checks.dtype("dtype", dtype, CODE_DTYPES)
    return empty(x, dtype=dtype), empty(x, x.shape[:-1], torch.float32)


def indexer_compress_epilog(
    x: Tensor, key: Tensor, key_dequant_scale: Tensor, slot_mapping: Tensor, hadamard: bool = False
) -> None:
    """`indexer_quantize` into a paged cache of keys and one of scales, in place.

    Args:
        x: [..., D], with D up to 512.
        key: [pages, page size, 1, D], whose dtype is that of the codes.
        key_dequant_scale: float32 or float16 [pages, page size, 1].
        slot_mapping: [...]: each row's `page * page size + row`. A slot outside the cache is skipped.
        hadamard: Applies an orthonormal Hadamard transform first. D must then be a power of two up to 256.
    """
    checks = _check_rows("indexer_compress_epilog", x, hadamard)
    checks.tensor("key", key, CODE_DTYPES, ("pages", "page size", 1, x.shape[-1]))
    checks.tensor("key_dequant_scale", key_dequant_scale, (torch.float32, torch.float16), key.shape[:-1])
    checks.writable("key", key)
    checks.writable("key_dequant_scale", key_dequant_scale)
    checks.tensor("slot_mapping", slot_mapping, INDICES, x.shape[:-1])


def _check_rows(op: str, x: Tensor, hadamard: bool) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, shape=(*x.shape[:-1], "head size"))
    size = x.shape[-1]
    checks.between("the head size", size, 1, MOST_CHANNELS)
    if hadamard and not any(size == 1 << bit for bit in range(MOST_ROTATED_CHANNELS.bit_length())):
        raise checks.refuse("the head size", size, f"a power of two up to {MOST_ROTATED_CHANNELS} with hadamard")
    return checks


def _check_operands(
    checks: Checks,
    dtypes: Collection[torch.dtype],
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_lengths: Tensor | None,
    block_table: Tensor | None,
) -> int:
    """Returns the number of sequences."""
    is_packed = query.dim() == 3 and query_lengths is not None
    tokens = ("packed tokens",) if is_packed else ("batch", "tokens")
    checks.tensor("query", query, dtypes, (*tokens, "heads", "head size"))
    checks.between("the number of heads", query.shape[-2], 1, MAX_POSITIONS)
    checks.between("the head size", query.shape[-1], 1, MOST_CHANNELS)
    checks.tensor("weights", weights, shape=query.shape[:-1])
    checks.tensor("actual_seq_lengths_query", query_lengths, INDICES, ("batch" if is_packed else query.shape[0],))
    batch = query.shape[0] if query_lengths is None else query_lengths.shape[0]
    if is_packed and batch == 0:
        raise checks.refuse("actual_seq_lengths_query", "empty", "of length 1 or more")
    check_paged(checks, "key", key, "block_table", block_table, batch, (query.dtype,), query.shape[-1])
    return batch


def _selection(
    checks: Checks, query: Tensor, metadata: Tensor | None, count: int, mode: int, ratio: int, counts: Tensor | None
) -> Tensor:
    checks.tensor("metadata", metadata, (torch.int32,), (PLAN_SIZE,))
    checks.between("sparse_count", count, 1, MOST_SELECTED)
    if mode not in (CAUSAL, UNMASKED):
        raise checks.refuse("sparse_mode", mode, f"{CAUSAL} (causal) or {UNMASKED} (no mask)")
    checks.between("cmp_ratio", ratio, 1, MAX_POSITIONS)
    checks.tensor("cmp_counts", counts, INDICES, query.shape[:-2])
    return empty(query, (*query.shape[:-2], 1, count), torch.int32)
