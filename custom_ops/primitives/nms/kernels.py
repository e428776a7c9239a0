"""Greedy suppression: all the overlaps in parallel, then a chain of programs that decide a block each.

Boxes are ranked by score. A word has a bit for each box of a block. For each block, and each block up to it, `overlaps`
has a word for each of the former's boxes: the better boxes that overlap it. That is the lower triangle, packed.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d, load_float

FIELDS = tl.constexpr(5)
HALF_WORD = tl.constexpr(2**32 - 1)


@triton.jit(do_not_specialize=["box_count"])
def rank_boxes(ranked: tl.tensor, boxes: tl.tuple, order: tl.tensor, box_count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`ranked` is [blocks, FIELDS, BLOCK]. Every box is read once for each block, which from there takes no lookup."""
    lanes = tl.arange(0, BLOCK)
    ranks = tl.program_id(0) * BLOCK + lanes
    exists = ranks < box_count
    index = tl.load(order + ranks, exists, 0)
    left, top = load_float(address_2d(boxes, index, 0), exists), load_float(address_2d(boxes, index, 1), exists)
    right, bottom = load_float(address_2d(boxes, index, 2), exists), load_float(address_2d(boxes, index, 3), exists)
    fields = (left, top, right, bottom, (right - left) * (bottom - top))
    for FIELD in tl.static_range(FIELDS):
        tl.store(ranked + (tl.program_id(0) * FIELDS + FIELD) * BLOCK + lanes, fields[FIELD])


@triton.jit
def _load_boxes(ranked: tl.tensor, block: tl.tensor, lanes: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for FIELD in tl.static_range(FIELDS):
        fields += (tl.load(ranked + (block * FIELDS + FIELD) * BLOCK + lanes),)
    return fields


@triton.jit
def _words_of(overlaps: tl.tensor, block: tl.tensor, other_block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return overlaps + (tl.cast(block, tl.int64) * (block + 1) // 2 + other_block) * BLOCK


@triton.jit
def _overlap(boxes: tl.tuple, other: tl.tuple, threshold: tl.tensor) -> tl.tensor:
    """The arithmetic is torchvision's, step for step, since one rounding can decide a box."""
    left, top, right, bottom, area = boxes
    other_left, other_top, other_right, other_bottom, other_area = other
    width = tl.maximum(tl.minimum(right, other_right) - tl.maximum(left, other_left), 0.0)
    height = tl.maximum(tl.minimum(bottom, other_bottom) - tl.maximum(top, other_top), 0.0)
    shared = width * height
    # Most pairs share nothing, and an exact division of 0 takes a slow path.
    union, apart = area + other_area - shared, shared == 0
    exceeds = tl.div_rn(tl.where(apart, 1.0, shared), union) > threshold
    return tl.where(apart, (threshold < 0) & (tl.abs(union) > 0), exceeds)


@triton.jit(do_not_specialize=["box_count"])
def mark_overlaps(
    overlaps: tl.tensor,
    ranked: tl.tensor,
    box_count: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block_count, lanes = tl.cdiv(box_count, BLOCK), tl.arange(0, BLOCK)
    block, better_block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    if better_block <= block:
        own, words = _load_boxes(ranked, block, lanes, BLOCK), tl.zeros((BLOCK,), tl.int64)
        # A thread builds the words of its own boxes bit by bit, so nothing crosses between threads.
        for better in tl.range(0, BLOCK, loop_unroll_factor=4):
            overlap = _overlap(own, _load_boxes(ranked, better_block, better, BLOCK), threshold)
            words |= overlap.to(tl.int64) << better
        if better_block == block:
            words &= (1 << lanes.to(tl.int64)) - 1
        tl.store(_words_of(overlaps, block, better_block, BLOCK) + lanes, words)


@triton.jit
def _as_word(flags: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(flags, 1 << lanes.to(tl.int64), 0))


@triton.jit
def _settle(candidates: tl.tensor, rivals: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The word of the boxes that a block keeps: the candidates that no kept rival overlaps.

    That is circular, but a box depends only on better ones, so guessing again from the last guess converges. It takes
    a round for each link in the longest chain of overlaps, where going box by box would always take BLOCK.
    """
    guess, kept = tl.cast(0, tl.int64), _as_word(candidates, lanes)
    while guess != kept:
        guess = kept
        kept = _as_word(candidates & (rivals & guess == 0), lanes)
    return kept


@triton.jit
def _publish(verdicts: tl.tensor, block: tl.tensor, kept: tl.tensor, found: tl.tensor) -> None:
    """Half of `kept` goes in each of two words, under `found + 1`. So a word is its own flag, and needs no fence."""
    stamp = (found + 1).to(tl.int64) << 32
    tl.atomic_xchg(verdicts + 2 * block, stamp | kept & HALF_WORD, sem="relaxed")
    tl.atomic_xchg(verdicts + 2 * block + 1, stamp | kept >> 32 & HALF_WORD, sem="relaxed")


@triton.jit
def _await_verdict(verdicts: tl.tensor, block: tl.tensor) -> tl.tuple:
    """The word of the boxes that a block keeps, and the number kept up to its end."""
    low, high = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    while (low == 0) | (high == 0):
        low, high = tl.load(verdicts + 2 * block, volatile=True), tl.load(verdicts + 2 * block + 1, volatile=True)
    return high << 32 | low & HALF_WORD, (low >> 32).to(tl.int32) - 1


@triton.jit(do_not_specialize=["box_count", "capacity"])
def sweep(
    indices: tl.tensor,
    count: tl.tensor,
    tickets: tl.tensor,
    verdicts: tl.tensor,
    overlaps: tl.tensor,
    order: tl.tensor,
    box_count: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `indices`, which has room for `capacity`. `tickets` and `verdicts` start as zeros.

    Each program applies the earlier blocks' verdicts as they come, so that only the last of them holds it up.
    """
    # CUDA starts programs in no promised order. With tickets, those that one waits for are already running.
    block, lanes = tl.atomic_add(tickets, 1, sem="relaxed"), tl.arange(0, BLOCK)
    ranks = block * BLOCK + lanes
    candidates = ranks < box_count
    rivals = tl.load(_words_of(overlaps, block, block, BLOCK) + lanes, candidates, 0)
    own_indices = tl.load(order + ranks, candidates)
    earlier, found = 0, 0
    while (earlier < block) & (found < capacity):
        better_rivals = tl.load(_words_of(overlaps, block, earlier, BLOCK) + lanes)
        better_kept, found = _await_verdict(verdicts, earlier)
        candidates &= better_rivals & better_kept == 0
        earlier += 1

    kept = _settle(candidates & (found < capacity), rivals, lanes)
    is_kept = (kept >> lanes & 1).to(tl.int32)
    total = found + tl.sum(is_kept)
    _publish(verdicts, block, kept, total)
    places = found + tl.cumsum(is_kept, 0) - 1
    tl.store(indices + places, own_indices, (is_kept != 0) & (places < capacity))

    if block == tl.num_programs(0) - 1:
        tl.store(count, tl.minimum(total, capacity))
        for first_place in range(total, capacity, 16 * BLOCK):
            padding = first_place + tl.arange(0, 16 * BLOCK)
            tl.store(indices + padding, -1, padding < capacity)
