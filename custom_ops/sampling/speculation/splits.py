"""Rows of logits, split along the vocabulary, with a program for each split.

`stats` is float32 [batch, rows, 2, splits]: each split's maximum, then either its argmax or the sum of
exp(logit - maximum). Ids are far below 2^24, so float32 holds them exactly.
"""

import torch
import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_3d, address_4d

FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def load_logits(logits: tl.tuple, seq_idx: tl.tensor, row: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Finite values, with NaN as the lowest, so that no difference of two is NaN. Outside, -inf."""
    values = tl.load(address_3d(logits, seq_idx, row, ids), mask, 0.0).to(tl.float32)
    return tl.where(mask, tl.where(values > -FLOAT32_MAX, tl.minimum(values, FLOAT32_MAX), -FLOAT32_MAX), -INFINITY)


@triton.jit
def load_stats(
    stats: tl.tuple,
    seq_idx: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both fields of a sequence's `stats`, as [BLOCK_M, BLOCK_SPLITS]."""
    offs_m, offs_split = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_SPLITS)[None, :]
    mask = (offs_m < num_rows) & (offs_split < num_splits)
    split_max = tl.load(address_4d(stats, seq_idx, offs_m, 0, offs_split), mask, -INFINITY)
    return split_max, tl.load(address_4d(stats, seq_idx, offs_m, 1, offs_split), mask, 0.0)


@triton.jit
def split_stats(
    stats: tl.tuple,
    logits: tl.tuple,
    num_rows: tl.tensor,
    vocab_size: tl.tensor,
    GREEDY: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    num_splits = tl.cdiv(vocab_size, BLOCK_V)
    split, pid_m = tl.program_id(0) % num_splits, tl.program_id(0) // num_splits
    seq_idx, row = pid_m // num_rows, pid_m % num_rows
    ids = split * BLOCK_V + tl.arange(0, BLOCK_V)
    gdc_wait_and_launch(USE_GDC)
    values = load_logits(logits, seq_idx, row, ids, ids < vocab_size)
    split_max = tl.max(values, 0)
    if GREEDY:
        argmax_or_sum = tl.min(tl.where(values == split_max, ids, vocab_size), 0).to(tl.float32)
    else:
        argmax_or_sum = tl.sum(tl.exp(values - split_max), 0)
    tl.store(address_4d(stats, seq_idx, row, 0, split), split_max)
    tl.store(address_4d(stats, seq_idx, row, 1, split), argmax_or_sum)
