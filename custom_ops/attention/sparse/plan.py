"""Split-KV plans, which cut the keys of a few query tokens into splits of equal work. Each split is a work item.

A plan says only how many splits each token has. Kernels find their bounds from their own lengths, so a plan made for
other lengths gives the same results, and one made for other sizes is ignored. Its int32 entries are:

    [item]                token | split << 10 | num_splits << 20, or 0 for an idle item
    [MAX_ITEMS + token]   its first item | num_splits << 10
    [-1]                  num_tokens | num_items << 10
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.attention.sparse.tokens import MAX_POSITIONS, locate_token
from opweld.custom_ops.runtime.launch import contiguous, launch
from opweld.fake_impls.paging import PLAN_SIZE

MAX_ITEMS, MAX_TOKENS = PLAN_SIZE // 2, 384

_ITEMS, _HEADER = tl.constexpr(MAX_ITEMS), tl.constexpr(PLAN_SIZE - 1)
_BITS, _FIELD = tl.constexpr(10), tl.constexpr(1023)


class Work(NamedTuple):
    """A token at position p reads min(p + 1, window) keys and min((p + 1) // ratio, entries) more, in blocks."""

    window: int
    ratio: int
    entries: int
    block_n: int


def plan_items(num_tokens: int, resident: int) -> int:
    """The work items of a plan if `resident` run at once, or 0 where the tokens are too many to gain by one."""
    if not 0 < num_tokens <= MAX_TOKENS:
        return 0
    return min(resident if 4 * num_tokens <= 3 * resident else num_tokens + resident, MAX_ITEMS)


def make_plan(
    plan: Tensor, lengths: Tensor, cu_seqlens: Tensor | None, num_tokens: int, num_items: int, work: Work
) -> None:
    num_seqs = lengths.shape[0]
    launch(
        _cut_evenly,
        1,
        plan.device,
        plan=plan,
        lengths=contiguous(lengths),
        cu_seqlens=contiguous(cu_seqlens),
        num_seqs=num_seqs,
        q_len=max(num_tokens // max(num_seqs, 1), 1),
        num_tokens=num_tokens if num_items and num_seqs else 0,
        num_items=num_items if num_seqs else 0,
        **work._asdict(),
    )


@triton.jit(do_not_specialize=["num_seqs", "q_len", "num_tokens", "num_items", "window", "ratio", "entries", "block_n"])
def _cut_evenly(
    plan: tl.tensor,
    lengths: tl.tensor,
    cu_seqlens: tl.tensor,
    num_seqs: tl.tensor,
    q_len: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    window: tl.tensor,
    ratio: tl.tensor,
    entries: tl.tensor,
    block_n: tl.tensor,
) -> None:
    lanes = tl.arange(0, _ITEMS)
    seen = tl.zeros((_ITEMS,), tl.int32)
    if num_tokens > 0:
        seen = tl.maximum(locate_token(lanes, cu_seqlens, lengths, num_seqs, q_len, MAX_POSITIONS)[1] + 1, 0)
    blocks = tl.cdiv(tl.minimum(seen, window), block_n) + tl.cdiv(tl.minimum(seen // ratio, entries), block_n)
    blocks = tl.where(lanes < num_tokens, tl.maximum(blocks, 1), 0)

    # The fewest blocks a split with which the splits fit the items.
    too_few, enough = 0, tl.maximum(tl.max(blocks), 1)
    while enough - too_few > 1:
        trial = (too_few + enough) // 2
        fits = tl.sum(tl.minimum(tl.cdiv(blocks, trial), _ITEMS + 1)) <= num_items
        too_few, enough = tl.where(fits, too_few, trial), tl.where(fits, trial, enough)
    num_splits = tl.cdiv(blocks, enough)
    first = tl.cumsum(num_splits) - num_splits
    by_token = tl.where(lanes < num_tokens, first | num_splits << _BITS, 0)
    tl.store(plan + _ITEMS + lanes, tl.where(lanes + _ITEMS == _HEADER, num_tokens | num_items << _BITS, by_token))

    owner = tl.zeros((_ITEMS,), tl.int32)
    for BIT in tl.static_range(8, -1, -1):
        later = owner + (1 << BIT)
        owner = tl.where(tl.gather(first, later, 0) <= lanes, later, owner)
    entry = owner | (lanes - tl.gather(first, owner, 0)) << _BITS | tl.gather(num_splits, owner, 0) << 2 * _BITS
    tl.store(plan + lanes, tl.where(lanes < tl.sum(num_splits), entry, 0))


@triton.jit
def split_of_item(
    item: tl.tensor, plan: tl.tensor, num_tokens: tl.tensor, num_items: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An item's token, split and `num_splits`, which is 0 for an idle item. With no plan, all tokens have as many."""
    num_splits = num_items // num_tokens
    token, split = item // num_splits, item % num_splits
    if plan is not None:
        entry, applies = tl.load(plan + item), _applies(plan, num_tokens, num_items)
        token, split = tl.where(applies, entry & _FIELD, token), tl.where(applies, entry >> _BITS & _FIELD, split)
        num_splits = tl.where(applies, entry >> 2 * _BITS & _FIELD, num_splits)
    return token, split, tl.where((token < num_tokens) & (split < num_splits), num_splits, 0)


@triton.jit
def items_of_token(
    token: tl.tensor, plan: tl.tensor, num_tokens: tl.tensor, num_items: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first of a token's items, and their number."""
    num_splits = num_items // num_tokens
    first = token * num_splits
    if plan is not None:
        entry, applies = tl.load(plan + _ITEMS + token), _applies(plan, num_tokens, num_items)
        first = tl.where(applies, entry & _FIELD, first)
        num_splits = tl.where(applies, entry >> _BITS & _FIELD, num_splits)
    return first, tl.minimum(num_splits, num_items - first)


@triton.jit
def _applies(plan: tl.tensor, num_tokens: tl.tensor, num_items: tl.tensor) -> tl.tensor:
    return tl.load(plan + _HEADER) == (num_tokens | num_items << _BITS)
