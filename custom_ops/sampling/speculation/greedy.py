"""The greedy rule: a draft stands if it is its row's argmax."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.sampling.speculation.slices import LARGEST, load_summary
from opweld.custom_ops.sampling.speculation.verdict import first_refused, load_drafts, of_row, store_verdict


@triton.jit
def match_drafts(
    tokens: tl.tensor,
    accepted: tl.tensor,
    summary: tl.tuple,
    drafts: tl.tuple,
    row_count: tl.tensor,
    vocabulary: tl.tensor,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    gdc_wait_and_launch(USE_GDC)
    proposed = load_drafts(drafts, sequence, row_count, ROWS)
    peaks, ids = load_summary(summary, sequence, row_count, tl.cdiv(vocabulary, WIDTH), ROWS, SLICES)
    choices = tl.min(tl.where(peaks == tl.max(peaks, 1)[:, None], ids, LARGEST), 1).to(tl.int64)
    count = first_refused(choices == proposed)
    store_verdict(tokens, accepted, sequence, row_count, proposed, count, of_row(choices, count))
