"""Attention over the blocks of keys that a table lists for each block of queries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, accumulator_dtype, broadcasts, empty, empty_heads
from opweld.fake_impls.flash import MAX_HEAD_SIZE, check_window

BLOCK_SIZES = (128, 256, 512, 1024)
SABI_DTYPES = (torch.uint16, torch.int16, *INDICES)


def blitz_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sabi: Tensor | None = None,
    scale_value: float = 1.0,
    actual_seq_lengths: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    softmax_lse_flag: bool = False,
    atten_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention, in which a block of queries sees the key blocks that `sabi` lists. It has no gradients.

    Args:
        query: [B, heads, S, D], with D up to 256.
        key, value: [B, key heads, keys, D]. The value's head size may differ.
        sabi: Integers [B or 1, heads or 1, query blocks, entries], or None for all blocks. Order and repeats do not
            matter, and a number that is no block is padding.
        scale_value: The factor of the scores. Note that it is 1 by default.
        actual_seq_lengths, actual_seq_lengths_kv: [B]: the real queries and keys.
        block_shape: The queries and the keys in a block: 128, which is the default, 256, 512 or 1,024 each.
        atten_mask: Boolean, 2-D or 4-D. True hides a key.

    Returns:
        `(output, lse)`. The log-sum-exp is float32 [B, heads, S] with `softmax_lse_flag`, and otherwise empty. A query
        that sees no key gives zeros, and a log-sum-exp of `-inf`.
    """
    checks = Checks("blitz_sparse_attention", query.device)
    _check_operands(checks, query, key, value)
    (batch, heads, q_len, _), k_len = query.shape, key.shape[2]
    checks.tensor("actual_seq_lengths", actual_seq_lengths, INDICES, (batch,))
    checks.tensor("actual_seq_lengths_kv", actual_seq_lengths_kv, INDICES, (batch,))
    if block_shape is not None and (len(block_shape) != 2 or any(size not in BLOCK_SIZES for size in block_shape)):
        raise checks.refuse("block_shape", list(block_shape), f"two sizes out of {list(BLOCK_SIZES)}")
    if sabi is not None:
        _check_sabi(checks, sabi, batch, heads, *count_blocks(q_len, k_len, block_shape))
    if atten_mask is not None:
        _check_mask(checks, atten_mask, (batch, heads, q_len, k_len))

    lse_dtype = accumulator_dtype(query)
    lse = empty(query, query.shape[:3], lse_dtype) if softmax_lse_flag else absent(query, lse_dtype)
    return empty_heads(query, value.shape[3]), lse


def block_sizes(block_shape: Sequence[int] | None) -> tuple[int, int]:
    """Of queries and of keys."""
    return (128, 128) if block_shape is None else (block_shape[0], block_shape[1])


def count_blocks(q_len: int, k_len: int, block_shape: Sequence[int] | None) -> tuple[int, int]:
    q_block, k_block = block_sizes(block_shape)
    return (q_len + q_block - 1) // q_block, (k_len + k_block - 1) // k_block


def _check_operands(checks: Checks, query: Tensor, key: Tensor, value: Tensor) -> None:
    checks.tensor("query", query, shape=("batch", "heads", "queries", "head size"))
    checks.tensor("key", key, (query.dtype,), (query.shape[0], "key heads", "keys", query.shape[3]))
    checks.tensor("value", value, (query.dtype,), (*key.shape[:3], "value size"))
    if key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise checks.refuse("key's head count", key.shape[1], f"a divisor of query's {query.shape[1]}")
    for name, operand in (("query", query), ("value", value)):
        checks.between(f"{name}'s head size", operand.shape[3], 1, MAX_HEAD_SIZE)
    check_window(checks, query.shape[2], key.shape[2], -1, -1)


def _check_sabi(checks: Checks, sabi: Tensor, batch: int, heads: int, q_blocks: int, k_blocks: int) -> None:
    checks.tensor("sabi", sabi, SABI_DTYPES, ("batch or 1", "heads or 1", q_blocks, "entries"))
    if not broadcasts(sabi.shape[:2], (batch, heads)):
        raise checks.refuse("sabi", f"of shape {list(sabi.shape)}", f"broadcastable to {batch} x {heads} heads")
    # The largest uint16 is padding. A symbolic count is left to the real call.
    if isinstance(k_blocks, int) and k_blocks > torch.iinfo(sabi.dtype).max:
        raise checks.refuse("sabi", f"of type {sabi.dtype}", f"wide enough to number {k_blocks} key blocks")


def _check_mask(checks: Checks, mask: Tensor, scores: tuple[int, ...]) -> None:
    checks.tensor("atten_mask", mask, (torch.bool,))
    if mask.dim() not in (2, 4) or not broadcasts(mask.shape, scores[-mask.dim() :]):
        needed = f"2-D or 4-D, and broadcastable to {list(scores)}"
        raise checks.refuse("atten_mask", f"of shape {list(mask.shape)}", needed)
