"""Greedy verification: a draft is accepted if it is its row's argmax."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.sampling.speculation.splits import FLOAT32_MAX, load_stats
from opweld.custom_ops.sampling.speculation.verdict import first_rejected, load_drafts, of_row, store_verdict


@triton.jit
def rejection_sample_greedy(
    tokens: tl.tensor,
    accepted: tl.tensor,
    stats: tl.tuple,
    drafts: tl.tuple,
    num_rows: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    seq_idx = tl.program_id(0)
    gdc_wait_and_launch(USE_GDC)
    draft_ids = load_drafts(drafts, seq_idx, num_rows, BLOCK_M)
    split_max, ids = load_stats(stats, seq_idx, num_rows, tl.cdiv(vocab_size, BLOCK_V), BLOCK_M, BLOCK_SPLITS)
    choices = tl.min(tl.where(split_max == tl.max(split_max, 1)[:, None], ids, FLOAT32_MAX), 1).to(tl.int64)
    num_accepted = first_rejected(choices == draft_ids)
    store_verdict(tokens, accepted, seq_idx, num_rows, draft_ids, num_accepted, of_row(choices, num_accepted))
