"""Kernels that combine attention over separate sets of keys: unnormalised splits, or two finished results."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import normalize, shifted_exp
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, launch_next
from opweld.custom_ops.common.split_kv import combine_stats, load_stats
from opweld.custom_ops.common.tiles import address_3d, address_4d, load_float, load_tile, store_tile


@triton.jit(do_not_specialize=["q_len", "num_splits"])
def combine_splits(
    out: tl.tuple,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    sinks: tl.tensor,
    q_len: tl.tensor,
    num_splits: tl.tensor,
    NUM_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes some channels of one row, from all splits at once."""
    launch_next(USE_GDC)
    gdc_wait_and_launch(USE_GDC)
    D_BLOCKS: tl.constexpr = (VALUE_SIZE + BLOCK_D - 1) // BLOCK_D
    row = (tl.program_id(0) // D_BLOCKS).to(tl.int64)
    offs_d, splits = tl.program_id(0) % D_BLOCKS * BLOCK_D + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_SPLITS)[:, None]
    maxes, sums = load_stats(partial_stats, row, splits, num_splits)
    inside = (splits < num_splits) & (offs_d < VALUE_SIZE)[None, :]
    acc = tl.load(partial_out + (row * num_splits + splits) * VALUE_SIZE + offs_d[None, :], inside, 0.0)

    head = row // q_len % NUM_HEADS
    alphas, row_max, row_sum = combine_stats(maxes, sums, None)
    factor, row_lse = normalize(row_max, row_sum, sinks, head)
    result = tl.sum(acc * alphas, 0) * factor
    tl.store(address_4d(out, row // q_len // NUM_HEADS, head, row % q_len, offs_d), result, offs_d < VALUE_SIZE)
    tl.store(lse + row, row_lse, tl.program_id(0) % D_BLOCKS == 0)


@triton.jit(do_not_specialize=["num_heads", "q_len"])
def merge_states(
    out: tl.tuple,
    lse: tl.tuple,
    out_a: tl.tuple,
    lse_a: tl.tuple,
    out_b: tl.tuple,
    lse_b: tl.tuple,
    num_heads: tl.tensor,
    q_len: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    num_m_blocks = tl.cdiv(q_len, BLOCK_M)
    seq, head = tl.program_id(0) // num_m_blocks // num_heads, tl.program_id(0) // num_m_blocks % num_heads
    start_m = tl.program_id(0) % num_m_blocks * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    log_a = load_float(address_3d(lse_a, seq, head, offs_m), offs_m < q_len)
    log_b = load_float(address_3d(lse_b, seq, head, offs_m), offs_m < q_len)
    a = load_tile(out_a, seq, head, start_m, 0, q_len, SIZE, BLOCK_M, SIZE_PADDED).to(tl.float32)
    b = load_tile(out_b, seq, head, start_m, 0, q_len, SIZE, BLOCK_M, SIZE_PADDED).to(tl.float32)

    row_max = tl.maximum(log_a, log_b)
    is_infinite = (row_max == INFINITY) & (log_a == log_a) & (log_b == log_b)
    alpha_a, alpha_b = shifted_exp(log_a, row_max, LOG2_E), shifted_exp(log_b, row_max, LOG2_E)
    factor, row_lse = normalize(row_max, alpha_a + alpha_b, None, head)
    # Other libraries leave the output of a row without keys unwritten.
    acc = tl.where(log_a == -INFINITY, 0.0, a * alpha_a) + tl.where(log_b == -INFINITY, 0.0, b * alpha_b)
    store_tile(out, seq, head, start_m, q_len, SIZE, acc * factor)
    # An infinite part makes its alpha NaN, but the sum is known.
    tl.store(address_3d(lse, seq, head, offs_m), tl.where(is_infinite, INFINITY, row_lse), offs_m < q_len)
