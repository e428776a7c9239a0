"""`sparse_attention` for 64 heads of 512 channels on Hopper, in Gluon: a producer warpgroup and two consumers.

The accumulator fills half of the register file, so the consumers hold 256 channels each. One takes the scores and the
softmax, and hands `p` to the other through shared memory: halves of the scores would each read all of the queries, and
trade their maxima. Shared memory also holds the queries and two stages of keys. The kernel is persistent: it gathers a
tile's queries and first keys while it finishes the last.
"""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.attention.sparse.attend import RUN_TIME_SIZES, sparse_attention
from opweld.custom_ops.attention.sparse.fp8 import GROUP, decode_group, load_encoded
from opweld.custom_ops.attention.sparse.keys import CAPACITY, entries_in, query_of, rows_in, visible_keys
from opweld.custom_ops.attention.sparse.splits import count_tiles, finalize_split, schedule_tile, store_out
from opweld.custom_ops.attention.sparse.tokens import locate_token
from opweld.custom_ops.common.hopper.wgmma import (
    acc_layout,
    as_operand,
    empty_softmax,
    positions_in,
    scale_rows,
    zero_acc,
)
from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import shifted_exp
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.split_kv import split_blocks
from opweld.custom_ops.common.tiles import address_3d
from opweld.custom_ops.runtime.gluon_internals import barrier, copy_to_shared
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

# A thread moves 16 bytes at a time.
_VALUES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_RESULTS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))
_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_ANYWHERE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The buffers in shared memory are two stages of keys, and then the queries. The barriers say that each is empty, and
# then that each stage is full. The last two hand `p` and the rows' factors over, and back.
_QUERIES, _FULL, _HANDED_OVER, _HANDED_BACK, _NUM_BARRIERS = map(gl.constexpr, (2, 3, 5, 6, 7))
# The tensor cores are idle while an accumulator is rescaled. So `row_max` may lag this far, and `p` then reaches 8.
_SLACK = gl.constexpr(math.log(8))
_HELPER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(176), gl.constexpr(104)


@interpreted_as(sparse_attention)
@gluon.jit(do_not_specialize=RUN_TIME_SIZES)
def sparse_attention_hopper(
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    q: tl.tuple,
    q_rotary: tl.tuple,
    window: tl.tuple,
    entries: tl.tuple,
    rotary: tl.tuple,
    indices: tl.tuple,
    mask: tl.tuple,
    counts: tl.tensor,
    cu_seqlens: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    window_left: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    buffers = gl.allocate_shared_memory(DTYPE, [_QUERIES + 1, BLOCK_N, SIZE], _OPERAND)
    rotary_buffers = buffers  # Unused, since a warpgroup cannot be handed a local None.
    if rotary is not None:
        rotary_buffers = gl.allocate_shared_memory(DTYPE, [_QUERIES + 1, BLOCK_N, ROTARY_SIZE], _OPERAND)
    shared_p = gl.allocate_shared_memory(DTYPE, [BLOCK_M, BLOCK_N], _OPERAND)
    factors = gl.allocate_shared_memory(gl.float32, [BLOCK_M], _VECTOR)
    presence = gl.allocate_shared_memory(gl.int32, [2, BLOCK_N], _VECTOR)
    remaining = gl.allocate_shared_memory(gl.int32, [2, 1], _VECTOR)
    barriers = gl.allocate_shared_memory(gl.int64, [_NUM_BARRIERS, 1], mbarrier.MBarrierLayout())
    for INDEX in gl.static_range(_NUM_BARRIERS):
        mbarrier.init(barriers.index(INDEX), count=2 if INDEX < _QUERIES else 1)
    gdc_wait_and_launch(USE_GDC)
    gl.warp_specialize(
        [
            (_score, (
                buffers, rotary_buffers, shared_p, factors, presence, remaining, barriers, out, lse, partial_out,
                partial_stats, sinks, plan, num_tokens, num_items, scale, NUM_HEADS, ROTARY_SIZE,
            )),
            (_help, (
                buffers, shared_p, factors, remaining, barriers, out, partial_out, plan, num_tokens, num_items,
                NUM_HEADS,
            )),
            (_produce, (
                buffers, rotary_buffers, presence, remaining, barriers, q, q_rotary, window, entries, rotary, indices,
                mask, counts, cu_seqlens, lengths, plan, num_seqs, num_tokens, num_items, window_left, ratio, NUM_HEADS,
                WINDOW_PAGE, ENTRY_PAGE, HAS_ENTRIES,
            )),
        ],
        [4, 4],
        [_HELPER_REGISTERS, _PRODUCER_REGISTERS],
    )  # fmt: skip
    for INDEX in gl.static_range(_NUM_BARRIERS):
        mbarrier.invalidate(barriers.index(INDEX))


@gluon.jit
def _produce(
    buffers: gl.shared_memory_descriptor,
    rotary_buffers: gl.shared_memory_descriptor,
    presence: gl.shared_memory_descriptor,
    remaining: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    q: tl.tuple,
    q_rotary: tl.tuple,
    window: tl.tuple,
    entries: tl.tuple,
    rotary: tl.tuple,
    indices: tl.tuple,
    mask: tl.tuple,
    counts: tl.tensor,
    cu_seqlens: tl.tensor,
    lengths: tl.tensor,
    plan: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    window_left: tl.tensor,
    ratio: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
) -> None:
    """Every tile gets a block, if only one without keys."""
    QUANTIZED: gl.constexpr = window[0].dtype.element_ty == gl.uint8
    BLOCK_M: gl.constexpr = buffers.shape[1]
    offs_n = gl.arange(0, BLOCK_M, gl.SliceLayout(1, _CODES if QUANTIZED else _VALUES))
    step, tile_iter = 0, 0
    for tile in range(gl.program_id(0), count_tiles(num_items, NUM_HEADS, BLOCK_M), gl.num_programs(0)):
        _, first_head, token, split, num_splits = schedule_tile(tile, plan, num_tokens, num_items, NUM_HEADS, BLOCK_M)
        if num_splits > 0:
            seq, position = locate_token(token, cu_seqlens, lengths, num_seqs, num_tokens // num_seqs, window[CAPACITY])
            blocks, bounds = visible_keys(
                token, position, offs_n, window, entries, indices, counts, window_left, ratio, HAS_ENTRIES
            )
            first, end = split_blocks(split, num_splits, blocks)
            query, last = query_of(token, seq, position, end, window, window_left), gl.maximum(end - 1, first)
            found = entries_in(first, offs_n, query, bounds, indices)
            for n_block in range(first, last + 1):
                rows, rotary_rows, present = rows_in(
                    n_block, offs_n, found, query, bounds, window, entries, rotary, mask,
                    WINDOW_PAGE, ENTRY_PAGE, HAS_ENTRIES,
                )  # fmt: skip
                found = entries_in(n_block + 1, offs_n, query, bounds, indices)
                if QUANTIZED:
                    in_group = gl.arange(0, GROUP, gl.SliceLayout(0, _CODES))
                    encoded = load_encoded(rows[:, None], present[:, None], in_group[None, :])
                # A wait for the phase before the first passes at once.
                mbarrier.wait(barriers.index(step & 1), ~step >> 1 & 1)
                if not QUANTIZED:
                    _copy_rows(buffers.index(step & 1), rows, present)
                if rotary is not None:
                    _copy_rows(rotary_buffers.index(step & 1), rotary_rows, present)
                if n_block == first:
                    mbarrier.wait(barriers.index(_QUERIES), ~tile_iter & 1)
                    heads = first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, _VALUES))
                    _copy_rows(buffers.index(_QUERIES), address_3d(q, token, heads, 0), heads < NUM_HEADS)
                    if rotary is not None:
                        target = rotary_buffers.index(_QUERIES)
                        _copy_rows(target, address_3d(q_rotary, token, heads, 0), heads < NUM_HEADS)
                if QUANTIZED:
                    for INDEX in gl.static_range(buffers.shape[2] // GROUP):
                        buffers.index(step & 1).slice(INDEX * GROUP, GROUP, 1).store(decode_group(encoded, INDEX))
                presence.index(step & 1).store(present.to(gl.int32))
                remaining.index(step & 1).store(gl.full([1], last - n_block, gl.int32, gl.SliceLayout(1, _VALUES)))
                hopper.async_copy.wait_group(0)
                _publish()
                mbarrier.arrive(barriers.index(_FULL + (step & 1)))
                step += 1
            tile_iter += 1


@gluon.jit
def _score(
    buffers: gl.shared_memory_descriptor,
    rotary_buffers: gl.shared_memory_descriptor,
    shared_p: gl.shared_memory_descriptor,
    factors: gl.shared_memory_descriptor,
    presence: gl.shared_memory_descriptor,
    remaining: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = buffers.shape[1]
    HALF: gl.constexpr = buffers.shape[2] // 2
    step, handovers = 0, 0
    for tile in range(gl.program_id(0), count_tiles(num_items, NUM_HEADS, BLOCK_M), gl.num_programs(0)):
        item, first_head, token, _, num_splits = schedule_tile(tile, plan, num_tokens, num_items, NUM_HEADS, BLOCK_M)
        if num_splits > 0:
            row_max, row_sum = empty_softmax(BLOCK_M)
            acc, to_come = zero_acc(HALF), 1
            while to_come > 0:
                # The shift gives 0. A constant index would have the queries' 32 descriptors kept in registers.
                stage, queries = step & 1, _QUERIES + (step >> 31)
                mbarrier.wait(barriers.index(_FULL + stage), step >> 1 & 1)
                keys = buffers.index(stage).permute((1, 0))
                qk = hopper.warpgroup_mma(buffers.index(queries), keys, zero_acc(BLOCK_M), use_acc=False, is_async=True)
                if ROTARY_SIZE > 0:
                    rotary_keys = rotary_buffers.index(stage).permute((1, 0))
                    qk = hopper.warpgroup_mma(rotary_buffers.index(queries), rotary_keys, qk, is_async=True)
                visible = presence.index(stage).load(gl.SliceLayout(0, acc_layout(BLOCK_M))) != 0
                to_come = gl.max(remaining.index(stage).load(_ANYWHERE), 0)
                mbarrier.wait(barriers.index(_HANDED_BACK), ~handovers & 1)
                scores = gl.where(visible[None, :], hopper.warpgroup_mma_wait(0, deps=[qk]) * scale, -INFINITY)

                block_max = gl.max(scores, 1)
                new_max = gl.where(block_max > row_max + _SLACK, block_max, row_max)
                p, alpha = shifted_exp(scores, new_max[:, None], LOG2_E), shifted_exp(row_max, new_max, LOG2_E)
                row_max, row_sum = new_max, row_sum * alpha + gl.sum(p, 1)
                shared_p.store(p.to(buffers.dtype))
                factors.store(alpha)
                _publish()
                mbarrier.arrive(barriers.index(_HANDED_OVER))
                mbarrier.arrive(barriers.index(_QUERIES), pred=to_come == 0)
                values = buffers.index(stage).slice(0, HALF, 1)
                acc = hopper.warpgroup_mma(as_operand(p, buffers.dtype, HALF), values, _rescaled(acc, factors))
                barrier()
                mbarrier.arrive(barriers.index(stage), pred=to_come > 0)
                step, handovers = step + 1, handovers + 1

            heads = first_head + gl.arange(0, BLOCK_M, row_max.type.layout)
            factor = finalize_split(
                lse, partial_stats, sinks, token, item, num_splits, heads, row_max, row_sum, NUM_HEADS
            )
            mbarrier.wait(barriers.index(_HANDED_BACK), ~handovers & 1)
            factors.store(factor)
            barrier()
            mbarrier.arrive(barriers.index(_HANDED_OVER))
            handovers += 1
            place = (token, item, num_splits, first_head)
            _store_half(out, partial_out, buffers, barriers, ~step & 1, place, scale_rows(acc, factor), NUM_HEADS, 0)


@gluon.jit
def _help(
    buffers: gl.shared_memory_descriptor,
    shared_p: gl.shared_memory_descriptor,
    factors: gl.shared_memory_descriptor,
    remaining: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    out: tl.tensor,
    partial_out: tl.tensor,
    plan: tl.tensor,
    num_tokens: tl.tensor,
    num_items: tl.tensor,
    NUM_HEADS: tl.constexpr,
) -> None:
    """The second half of the channels. A stage is full by the time that its `p` is handed over."""
    BLOCK_M: gl.constexpr = buffers.shape[1]
    HALF: gl.constexpr = buffers.shape[2] // 2
    ROWS: gl.constexpr = gl.SliceLayout(1, acc_layout(HALF))
    step, handovers = 0, 0
    for tile in range(gl.program_id(0), count_tiles(num_items, NUM_HEADS, BLOCK_M), gl.num_programs(0)):
        item, first_head, token, _, num_splits = schedule_tile(tile, plan, num_tokens, num_items, NUM_HEADS, BLOCK_M)
        if num_splits > 0:
            acc, to_come = zero_acc(HALF), 1
            while to_come > 0:
                stage = step & 1
                mbarrier.wait(barriers.index(_HANDED_OVER), handovers & 1)
                to_come = gl.max(remaining.index(stage).load(_ANYWHERE), 0)
                values = buffers.index(stage).slice(HALF, HALF, 1)
                acc = hopper.warpgroup_mma(shared_p, values, _rescaled(acc, factors))
                barrier()
                mbarrier.arrive(barriers.index(stage), pred=to_come > 0)
                mbarrier.arrive(barriers.index(_HANDED_BACK))
                step, handovers = step + 1, handovers + 1

            mbarrier.wait(barriers.index(_HANDED_OVER), handovers & 1)
            acc *= factors.load(ROWS)[:, None]
            barrier()
            mbarrier.arrive(barriers.index(_HANDED_BACK))
            handovers += 1
            place = (token, item, num_splits, first_head)
            _store_half(out, partial_out, buffers, barriers, ~step & 1, place, acc, NUM_HEADS, HALF)


@gluon.jit
def _rescaled(acc: tl.tensor, factors: gl.shared_memory_descriptor) -> tl.tensor:
    """Each warp looks at all the factors, so they agree without a barrier."""
    if gl.max((factors.load(_IN_EACH_WARP) != 1).to(gl.int32), 0) != 0:
        acc *= factors.load(gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc


@gluon.jit
def _store_half(
    out: tl.tensor,
    partial_out: tl.tensor,
    buffers: gl.shared_memory_descriptor,
    barriers: gl.shared_memory_descriptor,
    stage: tl.tensor,
    place: tl.tuple,
    acc: tl.tensor,
    NUM_HEADS: tl.constexpr,
    START: tl.constexpr,
) -> None:
    """The results pass through the last stage of keys, to leave in whole rows."""
    token, item, num_splits, first_head = place
    staged = buffers.index(stage).slice(START, acc.shape[1], 1)
    staged.store(acc.to(buffers.dtype))
    barrier()
    results = staged.load(_RESULTS)
    barrier()
    mbarrier.arrive(barriers.index(stage))
    rows, offs_d = first_head + positions_in(results, 0)[:, None], START + positions_in(results, 1)[None, :]
    store_out(out, partial_out, token, item, num_splits, rows, offs_d, results, NUM_HEADS, buffers.shape[2])


@gluon.jit
def _copy_rows(target: gl.shared_memory_descriptor, rows: tl.tensor, present: tl.tensor) -> None:
    """An absent row becomes zeros."""
    offs_d = gl.arange(0, target.shape[1], gl.SliceLayout(0, _VALUES))
    copy_to_shared(target, rows[:, None] + offs_d[None, :], present[:, None])
    hopper.async_copy.commit_group()


@gluon.jit
def _publish() -> None:
    """Lets both warpgroups' tensor cores read what any thread has put in shared memory."""
    hopper.fence_async_shared()
    barrier()
