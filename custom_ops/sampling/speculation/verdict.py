"""What the greedy and the sampling rule share: reading a sequence's drafts, and writing its result."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d


@triton.jit
def load_drafts(drafts: tl.tuple, sequence: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The draft that each row judges. From the last row on there is none, and -1 is refused like any bad id."""
    rows = tl.arange(0, ROWS)
    if drafts is None:
        proposed = tl.full([ROWS], -1, tl.int64)
    else:
        proposed = tl.load(address_2d(drafts, sequence, rows), rows < row_count - 1, -1).to(tl.int64)
    return proposed


@triton.jit
def first_refused(agrees: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(agrees, agrees.shape[0], tl.arange(0, agrees.shape[0])), 0)


@triton.jit
def of_row(values: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == row, values, 0), 0)


@triton.jit
def store_verdict(
    tokens: tl.tensor,
    accepted: tl.tensor,
    sequence: tl.tensor,
    row_count: tl.tensor,
    proposed: tl.tensor,
    count: tl.tensor,
    extra: tl.tensor,
) -> None:
    rows = tl.arange(0, proposed.shape[0])
    emitted = tl.where(rows < count, proposed, tl.where(rows == count, extra, 0))
    tl.store(tokens + sequence.to(tl.int64) * row_count + rows, emitted, rows < row_count)
    tl.store(accepted + sequence, count)
