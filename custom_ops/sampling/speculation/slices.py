"""Rows of logits in slices, each summarised by a program of its own.

A summary is float32 [batch, rows, 2, slices]: each slice's peak, then either the id of that peak or the sum of
exp(logit - peak). Ids are far below 2^24, so float32 holds them exactly.
"""

import torch
import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_3d, address_4d

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def load_logits(logits: tl.tuple, sequence: tl.tensor, row: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Finite values, with NaN as the lowest, so that no difference of two is NaN. Outside, -inf."""
    values = tl.load(address_3d(logits, sequence, row, ids), inside, 0.0).to(tl.float32)
    return tl.where(inside, tl.where(values > -LARGEST, tl.minimum(values, LARGEST), -LARGEST), -INFINITY)


@triton.jit
def load_summary(
    summary: tl.tuple,
    sequence: tl.tensor,
    row_count: tl.tensor,
    slice_count: tl.tensor,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both fields of a sequence's summary, as [ROWS, SLICES]."""
    rows, slices = tl.arange(0, ROWS)[:, None], tl.arange(0, SLICES)[None, :]
    inside = (rows < row_count) & (slices < slice_count)
    peaks = tl.load(address_4d(summary, sequence, rows, 0, slices), inside, -INFINITY)
    return peaks, tl.load(address_4d(summary, sequence, rows, 1, slices), inside, 0.0)


@triton.jit
def summarize(
    summary: tl.tuple,
    logits: tl.tuple,
    row_count: tl.tensor,
    vocabulary: tl.tensor,
    GREEDY: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    slice_count = tl.cdiv(vocabulary, WIDTH)
    part, line = tl.program_id(0) % slice_count, tl.program_id(0) // slice_count
    sequence, row = line // row_count, line % row_count
    ids = part * WIDTH + tl.arange(0, WIDTH)
    gdc_wait_and_launch(USE_GDC)
    values = load_logits(logits, sequence, row, ids, ids < vocabulary)
    peak = tl.max(values, 0)
    if GREEDY:
        detail = tl.min(tl.where(values == peak, ids, vocabulary), 0).to(tl.float32)
    else:
        detail = tl.sum(tl.exp(values - peak), 0)
    tl.store(address_4d(summary, sequence, row, 0, part), peak)
    tl.store(address_4d(summary, sequence, row, 1, part), detail)
