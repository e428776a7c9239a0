"""Greedy suppression: all the overlaps in parallel, then a chain of programs that decide a block each.

Boxes are ranked by score. A word has a bit for each box of a block. For each block, and each block up to it,
`iou_masks` has a word for each of the former's boxes: the better boxes that overlap it. That is a block lower triangle.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_2d, load_float

FIELDS = tl.constexpr(5)
HALF_WORD = tl.constexpr(2**32 - 1)


@triton.jit(do_not_specialize=["num_boxes"])
def rank_boxes(ranked: tl.tensor, boxes: tl.tuple, order: tl.tensor, num_boxes: tl.tensor, BLOCK: tl.constexpr) -> None:
    """`ranked` is [blocks, FIELDS, BLOCK]. Every box is read once for each block, which from there takes no lookup."""
    offs = tl.arange(0, BLOCK)
    ranks = tl.program_id(0) * BLOCK + offs
    mask = ranks < num_boxes
    index = tl.load(order + ranks, mask, 0)
    x1, y1 = load_float(address_2d(boxes, index, 0), mask), load_float(address_2d(boxes, index, 1), mask)
    x2, y2 = load_float(address_2d(boxes, index, 2), mask), load_float(address_2d(boxes, index, 3), mask)
    fields = (x1, y1, x2, y2, (x2 - x1) * (y2 - y1))
    for FIELD in tl.static_range(FIELDS):
        tl.store(ranked + (tl.program_id(0) * FIELDS + FIELD) * BLOCK + offs, fields[FIELD])


@triton.jit
def _load_boxes(ranked: tl.tensor, block: tl.tensor, offs: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for FIELD in tl.static_range(FIELDS):
        fields += (tl.load(ranked + (block * FIELDS + FIELD) * BLOCK + offs),)
    return fields


@triton.jit
def _words_of(iou_masks: tl.tensor, block: tl.tensor, other_block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return iou_masks + (tl.cast(block, tl.int64) * (block + 1) // 2 + other_block) * BLOCK


@triton.jit
def _iou_exceeds(boxes: tl.tuple, other: tl.tuple, iou_threshold: tl.tensor) -> tl.tensor:
    """The arithmetic is torchvision's, step for step, since one rounding can decide a box."""
    x1, y1, x2, y2, area = boxes
    other_x1, other_y1, other_x2, other_y2, other_area = other
    width = tl.maximum(tl.minimum(x2, other_x2) - tl.maximum(x1, other_x1), 0.0)
    height = tl.maximum(tl.minimum(y2, other_y2) - tl.maximum(y1, other_y1), 0.0)
    intersection = width * height
    # Most pairs share nothing, and an exact division of 0 takes a slow path.
    union, disjoint = area + other_area - intersection, intersection == 0
    exceeds = tl.div_rn(tl.where(disjoint, 1.0, intersection), union) > iou_threshold
    return tl.where(disjoint, (iou_threshold < 0) & (tl.abs(union) > 0), exceeds)


@triton.jit(do_not_specialize=["num_boxes"])
def nms_masks(
    iou_masks: tl.tensor, ranked: tl.tensor, num_boxes: tl.tensor, iou_threshold: tl.tensor, BLOCK: tl.constexpr
) -> None:
    num_blocks, offs = tl.cdiv(num_boxes, BLOCK), tl.arange(0, BLOCK)
    block, better_block = tl.program_id(0) // num_blocks, tl.program_id(0) % num_blocks
    if better_block <= block:
        own, words = _load_boxes(ranked, block, offs, BLOCK), tl.zeros((BLOCK,), tl.int64)
        # A thread builds the words of its own boxes bit by bit, so nothing crosses between threads.
        for better in tl.range(0, BLOCK, loop_unroll_factor=4):
            overlap = _iou_exceeds(own, _load_boxes(ranked, better_block, better, BLOCK), iou_threshold)
            words |= overlap.to(tl.int64) << better
        if better_block == block:
            words &= (1 << offs.to(tl.int64)) - 1
        tl.store(_words_of(iou_masks, block, better_block, BLOCK) + offs, words)


@triton.jit
def _as_word(flags: tl.tensor, offs: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(flags, 1 << offs.to(tl.int64), 0))


@triton.jit
def _settle(candidates: tl.tensor, rivals: tl.tensor, offs: tl.tensor) -> tl.tensor:
    """The word of the boxes that a block keeps: the candidates that no kept rival overlaps.

    That is circular, but a box depends only on better ones, so guessing again from the last guess converges. It takes
    a round for each link in the longest chain of overlaps, where going box by box would always take BLOCK.
    """
    guess, kept = tl.cast(0, tl.int64), _as_word(candidates, offs)
    while guess != kept:
        guess = kept
        kept = _as_word(candidates & (rivals & guess == 0), offs)
    return kept


@triton.jit
def _publish(keep_masks: tl.tensor, block: tl.tensor, kept: tl.tensor, num_kept: tl.tensor) -> None:
    """Half of `kept` goes in each of two words, under `num_kept + 1`. So a word is its own flag, and needs no fence."""
    stamp = (num_kept + 1).to(tl.int64) << 32
    tl.atomic_xchg(keep_masks + 2 * block, stamp | kept & HALF_WORD, sem="relaxed")
    tl.atomic_xchg(keep_masks + 2 * block + 1, stamp | kept >> 32 & HALF_WORD, sem="relaxed")


@triton.jit
def _await_keep_mask(keep_masks: tl.tensor, block: tl.tensor) -> tl.tuple:
    """The word of the boxes that a block keeps, and the number kept up to its end."""
    low, high = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    while (low == 0) | (high == 0):
        low, high = tl.load(keep_masks + 2 * block, volatile=True), tl.load(keep_masks + 2 * block + 1, volatile=True)
    return high << 32 | low & HALF_WORD, (low >> 32).to(tl.int32) - 1


@triton.jit(do_not_specialize=["num_boxes", "max_output"])
def nms_sweep(
    indices: tl.tensor,
    count: tl.tensor,
    tickets: tl.tensor,
    keep_masks: tl.tensor,
    iou_masks: tl.tensor,
    order: tl.tensor,
    num_boxes: tl.tensor,
    max_output: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `indices`, which has room for `max_output`. `tickets` and `keep_masks` start as zeros.

    Each program applies the earlier blocks' keep masks as they come, so that only the last of them holds it up.
    """
    # CUDA starts programs in no promised order. With tickets, those that one waits for are already running.
    block, offs = tl.atomic_add(tickets, 1, sem="relaxed"), tl.arange(0, BLOCK)
    ranks = block * BLOCK + offs
    candidates = ranks < num_boxes
    rivals = tl.load(_words_of(iou_masks, block, block, BLOCK) + offs, candidates, 0)
    own_indices = tl.load(order + ranks, candidates)
    earlier, num_kept = 0, 0
    while (earlier < block) & (num_kept < max_output):
        better_rivals = tl.load(_words_of(iou_masks, block, earlier, BLOCK) + offs)
        better_kept, num_kept = _await_keep_mask(keep_masks, earlier)
        candidates &= better_rivals & better_kept == 0
        earlier += 1

    kept = _settle(candidates & (num_kept < max_output), rivals, offs)
    is_kept = (kept >> offs & 1).to(tl.int32)
    total = num_kept + tl.sum(is_kept)
    _publish(keep_masks, block, kept, total)
    offs_out = num_kept + tl.cumsum(is_kept, 0) - 1
    tl.store(indices + offs_out, own_indices, (is_kept != 0) & (offs_out < max_output))

    if block == tl.num_programs(0) - 1:
        tl.store(count, tl.minimum(total, max_output))
        for start in range(total, max_output, 16 * BLOCK):
            padding = start + tl.arange(0, 16 * BLOCK)
            tl.store(indices + padding, -1, padding < max_output)
