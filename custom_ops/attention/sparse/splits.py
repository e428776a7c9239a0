"""What becomes of a split of a token's keys: the output itself if it is the only one, and else a share in a combine.

A split leaves its own normalised output, in the output's dtype, with its `row_max` and `row_sum`.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse.plan import items_of_token, split_of_item
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import normalize, update_max
from opweld.custom_ops.common.pdl import gdc_wait_and_launch


@triton.jit
def count_tiles(num_items: tl.tensor, NUM_HEADS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """A tile is a block of heads of a work item."""
    return num_items * ((NUM_HEADS + BLOCK_M - 1) // BLOCK_M)


@triton.jit
def schedule_tile(
    tile: tl.tensor,
    plan: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    NUM_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The item, first head, token, split and `num_splits`. Late tokens see the most, so they start first."""
    HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_M - 1) // BLOCK_M
    item = num_items - 1 - tile // HEAD_BLOCKS
    token, split, num_splits = split_of_item(item, plan, num_tokens, num_items)
    return item, tile % HEAD_BLOCKS * BLOCK_M, token, split, num_splits


@triton.jit
def finalize_split(
    lse: tl.tensor,
    partial_stats: tl.tensor,
    sinks: tl.tensor,
    token: tl.tensor,
    item: tl.tensor,
    num_splits: tl.tensor,
    heads: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    NUM_HEADS: tl.constexpr,
) -> tl.tensor:
    """Stores the softmax's statistics, and returns the factor that normalises `acc`."""
    factor, row_lse = normalize(row_max, row_sum, sinks, tl.minimum(heads, NUM_HEADS - 1))
    if lse is not None:
        tl.store(lse + token.to(tl.int64) * NUM_HEADS + heads, row_lse, (heads < NUM_HEADS) & (num_splits == 1))
    if partial_stats is not None:
        tl.store(partial_stats + (item * NUM_HEADS + heads) * 2, row_max, heads < NUM_HEADS)
        tl.store(partial_stats + (item * NUM_HEADS + heads) * 2 + 1, row_sum, heads < NUM_HEADS)
        factor = tl.where(num_splits == 1, factor, normalize(row_max, row_sum, None, heads)[0])
    return factor


@triton.jit
def store_out(
    out: tl.tensor,
    partial_out: tl.tensor,
    token: tl.tensor,
    item: tl.tensor,
    num_splits: tl.tensor,
    heads: tl.tensor,
    offs_d: tl.tensor,
    acc: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    target = out + token.to(tl.int64) * (NUM_HEADS * SIZE)
    if partial_out is not None:
        target = tl.where(num_splits == 1, target, partial_out + item.to(tl.int64) * (NUM_HEADS * SIZE))
    tl.store(target + heads * SIZE + offs_d, acc, (heads < NUM_HEADS) & (offs_d < SIZE))


@triton.jit(do_not_specialize=["num_tokens", "num_items"])
def sparse_combine(
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes one head of one token. The sink joins here, once."""
    gdc_wait_and_launch(USE_GDC)
    token, head = tl.program_id(0) // NUM_HEADS, tl.program_id(0) % NUM_HEADS
    first, num_splits = items_of_token(token, plan, num_tokens, num_items)
    if num_splits <= 1:
        return
    offs_d = tl.arange(0, SIZE_PADDED)
    row_max, row_sum, acc = tl.full((), -INFINITY, tl.float32), 0.0, tl.zeros((SIZE_PADDED,), tl.float32)
    for start in range(0, num_splits, BLOCK_SPLITS):
        present = start + tl.arange(0, BLOCK_SPLITS)[:, None] < num_splits
        rows = (first + start + tl.arange(0, BLOCK_SPLITS)[:, None]) * NUM_HEADS + head
        maxes = tl.load(partial_stats + 2 * rows, present, -INFINITY)
        sums = tl.load(partial_stats + 2 * rows + 1, present, 0.0)
        results = tl.load(partial_out + rows.to(tl.int64) * SIZE + offs_d, present & (offs_d < SIZE), 0.0)
        alphas, alpha, row_max = update_max(maxes, row_max, LOG2_E, None)
        weights = sums * alphas
        row_sum, acc = row_sum * alpha + tl.sum(weights), acc * alpha + tl.sum(weights * results.to(tl.float32), 0)
    factor, row_lse = normalize(row_max, row_sum, sinks, head)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + offs_d, acc * factor, offs_d < SIZE)
    if lse is not None:
        tl.store(lse + tl.program_id(0), row_lse)
