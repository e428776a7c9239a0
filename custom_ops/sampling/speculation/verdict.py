"""What greedy verification and rejection sampling share: reading a sequence's drafts, and writing its result."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d


@triton.jit
def load_drafts(drafts: tl.tuple, seq_idx: tl.tensor, num_rows: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The draft that each row verifies. From the last row on there is none, and -1 is rejected like any bad id."""
    offs_m = tl.arange(0, BLOCK_M)
    if drafts is None:
        draft_ids = tl.full([BLOCK_M], -1, tl.int64)
    else:
        draft_ids = tl.load(address_2d(drafts, seq_idx, offs_m), offs_m < num_rows - 1, -1).to(tl.int64)
    return draft_ids


@triton.jit
def first_rejected(accepts: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(accepts, accepts.shape[0], tl.arange(0, accepts.shape[0])), 0)


@triton.jit
def of_row(values: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == row, values, 0), 0)


@triton.jit
def store_verdict(
    tokens: tl.tensor,
    accepted: tl.tensor,
    seq_idx: tl.tensor,
    num_rows: tl.tensor,
    draft_ids: tl.tensor,
    num_accepted: tl.tensor,
    next_token: tl.tensor,
) -> None:
    offs_m = tl.arange(0, draft_ids.shape[0])
    emitted = tl.where(offs_m < num_accepted, draft_ids, tl.where(offs_m == num_accepted, next_token, 0))
    tl.store(tokens + seq_idx.to(tl.int64) * num_rows + offs_m, emitted, offs_m < num_rows)
    tl.store(accepted + seq_idx, num_accepted)
