"""Work plans, which cut the keys of a few query tokens into parts of equal work, one for each program's slot.

A plan says only into how many parts each token's keys are cut. Kernels find the parts from their own lengths, so a plan
made for other lengths gives the same results, and one made for other sizes is ignored. Its int32 entries are:

    [slot]                 token | part << 10 | parts << 20, or 0 for an idle slot
    [MOST_SLOTS + token]   its first slot | parts << 10
    [-1]                   tokens | slots << 10
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.attention.sparse.tokens import MOST_POSITIONS, place_of
from opweld.custom_ops.runtime.launch import contiguous, launch
from opweld.fake_impls.paging import PLAN_SIZE

MOST_SLOTS, MOST_TOKENS = PLAN_SIZE // 2, 384

_SLOTS, _HEADER = tl.constexpr(MOST_SLOTS), tl.constexpr(PLAN_SIZE - 1)
_BITS, _FIELD = tl.constexpr(10), tl.constexpr(1023)


class Work(NamedTuple):
    """A token at position p reads min(p + 1, window) keys and min((p + 1) // ratio, entries) more, a tile at a time."""

    window: int
    ratio: int
    entries: int
    tile: int


def slots_for(tokens: int, resident: int) -> int:
    """The slots of a plan if `resident` run at once, or 0 where the tokens are too many to gain by one."""
    if not 0 < tokens <= MOST_TOKENS:
        return 0
    return min(resident if 4 * tokens <= 3 * resident else tokens + resident, MOST_SLOTS)


def make_plan(plan: Tensor, lengths: Tensor, cu_seqlens: Tensor | None, tokens: int, slots: int, work: Work) -> None:
    sequences = lengths.shape[0]
    launch(
        _cut_evenly,
        1,
        plan.device,
        plan=plan,
        lengths=contiguous(lengths),
        cu_seqlens=contiguous(cu_seqlens),
        sequences=sequences,
        q_len=max(tokens // max(sequences, 1), 1),
        tokens=tokens if slots and sequences else 0,
        slots=slots if sequences else 0,
        **work._asdict(),
    )


@triton.jit(do_not_specialize=["sequences", "q_len", "tokens", "slots", "window", "ratio", "entries", "tile"])
def _cut_evenly(
    plan: tl.tensor,
    lengths: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    q_len: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    ratio: tl.tensor,
    entries: tl.tensor,
    tile: tl.tensor,
) -> None:
    lanes = tl.arange(0, _SLOTS)
    seen = tl.zeros((_SLOTS,), tl.int32)
    if tokens > 0:
        seen = tl.maximum(place_of(lanes, cu_seqlens, lengths, sequences, q_len, MOST_POSITIONS)[1] + 1, 0)
    tiles = tl.cdiv(tl.minimum(seen, window), tile) + tl.cdiv(tl.minimum(seen // ratio, entries), tile)
    tiles = tl.where(lanes < tokens, tl.maximum(tiles, 1), 0)

    # The fewest tiles a part with which the parts fit the slots.
    too_few, enough = 0, tl.maximum(tl.max(tiles), 1)
    while enough - too_few > 1:
        trial = (too_few + enough) // 2
        fits = tl.sum(tl.minimum(tl.cdiv(tiles, trial), _SLOTS + 1)) <= slots
        too_few, enough = tl.where(fits, too_few, trial), tl.where(fits, trial, enough)
    parts = tl.cdiv(tiles, enough)
    first = tl.cumsum(parts) - parts
    by_token = tl.where(lanes < tokens, first | parts << _BITS, 0)
    tl.store(plan + _SLOTS + lanes, tl.where(_SLOTS + lanes == _HEADER, tokens | slots << _BITS, by_token))

    owner = tl.zeros((_SLOTS,), tl.int32)
    for BIT in tl.static_range(8, -1, -1):
        later = owner + (1 << BIT)
        owner = tl.where(tl.gather(first, later, 0) <= lanes, later, owner)
    entry = owner | (lanes - tl.gather(first, owner, 0)) << _BITS | tl.gather(parts, owner, 0) << 2 * _BITS
    tl.store(plan + lanes, tl.where(lanes < tl.sum(parts), entry, 0))


@triton.jit
def part_in(
    slot: tl.tensor, plan: tl.tensor, tokens: tl.tensor, slots: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's token, which of its parts, and of how many. That is 0 for an idle slot. With no plan, all have alike."""
    parts = slots // tokens
    token, part = slot // parts, slot % parts
    if plan is not None:
        entry, applies = tl.load(plan + slot), _applies(plan, tokens, slots)
        token, part = tl.where(applies, entry & _FIELD, token), tl.where(applies, entry >> _BITS & _FIELD, part)
        parts = tl.where(applies, entry >> 2 * _BITS & _FIELD, parts)
    return token, part, tl.where((token < tokens) & (part < parts), parts, 0)


@triton.jit
def slots_of(token: tl.tensor, plan: tl.tensor, tokens: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first of a token's slots, and their number."""
    parts = slots // tokens
    first = token * parts
    if plan is not None:
        entry, applies = tl.load(plan + _SLOTS + token), _applies(plan, tokens, slots)
        first, parts = tl.where(applies, entry & _FIELD, first), tl.where(applies, entry >> _BITS & _FIELD, parts)
    return first, tl.minimum(parts, slots - first)


@triton.jit
def tiles_in(part: tl.tensor, parts: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A part's first tile, and the one past its last."""
    each, spare = tiles // parts, tiles % parts
    first = part * each + tl.minimum(part, spare)
    return first, first + each + (part < spare)


@triton.jit
def _applies(plan: tl.tensor, tokens: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return tl.load(plan + _HEADER) == (tokens | slots << _BITS)
