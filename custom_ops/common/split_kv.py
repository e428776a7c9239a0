"""Split-KV: programs take a softmax over separate parts of a row, and their results are combined afterwards.

A split's statistics are its `row_max` and `row_sum` in natural units, stored as [rows, 2, splits]. They are kept apart,
since in a row masked by a dtype's minimum their log-sum-exp would absorb the sum.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import shifted_exp


@triton.jit
def split_blocks(split: tl.tensor, num_splits: tl.tensor, num_blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A split's first block, and the one past its last. The splits differ by one block at most."""
    each, spare = num_blocks // num_splits, num_blocks % num_splits
    first = split * each + tl.minimum(split, spare)
    return first, first + each + (split < spare)


@triton.jit
def split_keys(
    begin: tl.tensor, end: tl.tensor, split: tl.tensor, num_splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A split's part of the keys from `begin` to `end`. It starts on a multiple of BLOCK_N, and may be empty."""
    blocks_each = tl.cdiv(tl.maximum(tl.cdiv(end, BLOCK_N) - begin // BLOCK_N, 0), num_splits)
    first = (begin // BLOCK_N + split * blocks_each) * BLOCK_N
    return first, tl.minimum(first + blocks_each * BLOCK_N, end)


@triton.jit
def store_stats(
    stats: tl.tensor, rows: tl.tensor, split: tl.tensor, num_splits: tl.tensor, values: tl.tuple, mask: tl.tensor
) -> None:
    """`values` is the split's `row_max` and `row_sum`."""
    tl.store(stats + 2 * rows * num_splits + split, values[0], mask)
    tl.store(stats + (2 * rows + 1) * num_splits + split, values[1], mask)


@triton.jit
def load_stats(
    stats: tl.tensor, rows: tl.tensor, splits: tl.tensor, num_splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The maxima and the sums of many splits. Those past `num_splits` have seen no key."""
    maxes = tl.load(stats + 2 * rows * num_splits + splits, splits < num_splits, -INFINITY)
    return maxes, tl.load(stats + (2 * rows + 1) * num_splits + splits, splits < num_splits, 0.0)


@triton.jit
def combine_stats(maxes: tl.tensor, sums: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each split's `alpha`, and the whole row's `row_max` and `row_sum`: scalars if AXIS is None, and else 2-D."""
    row_max = tl.max(maxes, AXIS, keep_dims=AXIS is not None)
    alphas = shifted_exp(maxes, row_max, LOG2_E)
    return alphas, row_max, tl.sum(sums * alphas, AXIS, keep_dims=AXIS is not None)
