"""`attend` for 64 heads of 512 channels on Hopper, in Gluon: one warpgroup gathers keys, and two multiply.

The sums fill half of the register file, so the two hold 256 channels each. Triton would have both compute every score.
Here each scores half of the keys, and they trade the weights through shared memory. That also holds the queries and two
tiles of keys. A program takes many jobs, and gathers the next one's queries and first keys while it finishes the last.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from opweld.custom_ops.attention.kv_cache.merge import shifted_exp
from opweld.custom_ops.attention.sparse.attend import RUN_TIME_SIZES, attend
from opweld.custom_ops.attention.sparse.fp8 import GROUP, decode_group, load_encoded
from opweld.custom_ops.attention.sparse.keys import CAPACITY, entries_in, reach_of, rows_in
from opweld.custom_ops.attention.sparse.parts import conclude, job_count, part_of_job, store_sums
from opweld.custom_ops.attention.sparse.plan import tiles_in
from opweld.custom_ops.attention.sparse.tokens import place_of
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_3d
from opweld.custom_ops.runtime.gluon_internals import barrier, copy_to_shared
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

# A thread moves 16 bytes at a time.
_VALUES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_RESULTS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [8, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
_ANYWHERE = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The tiles in shared memory are two of keys, and then the queries. The signals are that each is free, and then that
# each tile of keys is filled.
_QUERIES, _FILLED, _SIGNALS = map(gl.constexpr, (2, 3, 5))
_GATHERING_REGISTERS = gl.constexpr(104)


@interpreted_as(attend)
@gluon.jit(do_not_specialize=RUN_TIME_SIZES)
def attend_by_warpgroups(
    out: tl.tensor,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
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
    sequences: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    reach_back: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    tiles = gl.allocate_shared_memory(DTYPE, [_QUERIES + 1, KEYS, SIZE], _OPERAND)
    rotary_tiles = tiles  # Unused, since a warpgroup cannot be handed a local None.
    if rotary is not None:
        rotary_tiles = gl.allocate_shared_memory(DTYPE, [_QUERIES + 1, KEYS, ROTARY_SIZE], _OPERAND)
    presence = gl.allocate_shared_memory(gl.int32, [2, KEYS], _VECTOR)
    remaining = gl.allocate_shared_memory(gl.int32, [2, 1], _VECTOR)
    signals = gl.allocate_shared_memory(gl.int64, [_SIGNALS, 1], mbarrier.MBarrierLayout())
    for INDEX in gl.static_range(_SIGNALS):
        mbarrier.init(signals.index(INDEX), count=1)
    gdc_wait_and_launch(USE_GDC)
    gl.warp_specialize(
        [
            (_multiply, (
                tiles, rotary_tiles, presence, remaining, signals, out, lse, partial_sums, partial_states, sinks, plan,
                tokens, slots, scale, HEADS, ROTARY_SIZE,
            )),
            (_gather, (
                tiles, rotary_tiles, presence, remaining, signals, q, q_rotary, window, entries, rotary, indices, mask,
                counts, cu_seqlens, lengths, plan, sequences, tokens, slots, reach_back, ratio, HEADS, WINDOW_PAGE,
                ENTRY_PAGE, HAS_ENTRIES,
            )),
        ],
        [4],
        [_GATHERING_REGISTERS],
    )  # fmt: skip
    for INDEX in gl.static_range(_SIGNALS):
        mbarrier.invalidate(signals.index(INDEX))


@gluon.jit
def _gather(
    tiles: gl.shared_memory_descriptor,
    rotary_tiles: gl.shared_memory_descriptor,
    presence: gl.shared_memory_descriptor,
    remaining: gl.shared_memory_descriptor,
    signals: gl.shared_memory_descriptor,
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
    sequences: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    reach_back: tl.tensor,
    ratio: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW_PAGE: tl.constexpr,
    ENTRY_PAGE: tl.constexpr,
    HAS_ENTRIES: tl.constexpr,
) -> None:
    """Every job gets a tile, if only one without keys."""
    QUANTIZED: gl.constexpr = window[0].dtype.element_ty == gl.uint8
    ROWS: gl.constexpr = tiles.shape[1]
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, _CODES if QUANTIZED else _VALUES))
    step, jobs_begun = 0, 0
    for job in range(gl.program_id(0), job_count(slots, HEADS, ROWS), gl.num_programs(0)):
        _, first_head, token, part, parts = part_of_job(job, plan, tokens, slots, HEADS, ROWS)
        if parts > 0:
            sequence, position = place_of(token, cu_seqlens, lengths, sequences, tokens // sequences, window[CAPACITY])
            count, reach = reach_of(
                token, position, lanes, window, entries, indices, counts, reach_back, ratio, HAS_ENTRIES
            )
            first, past = tiles_in(part, parts, count)
            query, last = (token, sequence, position - reach_back, past), gl.maximum(past - 1, first)
            found = entries_in(first, lanes, query, reach, indices)
            for tile in range(first, last + 1):
                rows, rotary_rows, present = rows_in(
                    tile,
                    lanes,
                    found,
                    query,
                    reach,
                    window,
                    entries,
                    rotary,
                    mask,
                    WINDOW_PAGE,
                    ENTRY_PAGE,
                    HAS_ENTRIES,
                )
                found = entries_in(tile + 1, lanes, query, reach, indices)
                if QUANTIZED:
                    channels = gl.arange(0, GROUP, gl.SliceLayout(0, _CODES))
                    encoded = load_encoded(rows[:, None], present[:, None], channels[None, :])
                # A wait for the phase before the first passes at once.
                mbarrier.wait(signals.index(step & 1), ~step >> 1 & 1)
                if not QUANTIZED:
                    _copy_rows(tiles.index(step & 1), rows, present)
                if rotary is not None:
                    _copy_rows(rotary_tiles.index(step & 1), rotary_rows, present)
                if tile == first:
                    mbarrier.wait(signals.index(_QUERIES), ~jobs_begun & 1)
                    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, _VALUES))
                    _copy_rows(tiles.index(_QUERIES), address_3d(q, token, heads, 0), heads < HEADS)
                    if rotary is not None:
                        _copy_rows(rotary_tiles.index(_QUERIES), address_3d(q_rotary, token, heads, 0), heads < HEADS)
                if QUANTIZED:
                    for INDEX in gl.static_range(tiles.shape[2] // GROUP):
                        tiles.index(step & 1).slice(INDEX * GROUP, GROUP, 1).store(decode_group(encoded, INDEX))
                presence.index(step & 1).store(present.to(gl.int32))
                remaining.index(step & 1).store(gl.full([1], last - tile, gl.int32, gl.SliceLayout(1, _VALUES)))
                hopper.async_copy.wait_group(0)
                _publish()
                mbarrier.arrive(signals.index(_FILLED + (step & 1)))
                step += 1
            jobs_begun += 1


@gluon.jit
def _multiply(
    tiles: gl.shared_memory_descriptor,
    rotary_tiles: gl.shared_memory_descriptor,
    presence: gl.shared_memory_descriptor,
    remaining: gl.shared_memory_descriptor,
    signals: gl.shared_memory_descriptor,
    out: tl.tensor,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    sinks: tl.tensor,
    plan: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
) -> None:
    ROWS: gl.constexpr = tiles.shape[1]
    SIZE: gl.constexpr = tiles.shape[2]
    shared_weights = gl.allocate_shared_memory(tiles.dtype, [ROWS, ROWS], _OPERAND)
    step = 0
    for job in range(gl.program_id(0), job_count(slots, HEADS, ROWS), gl.num_programs(0)):
        slot, first_head, token, _, parts = part_of_job(job, plan, tokens, slots, HEADS, ROWS)
        if parts > 0:
            top = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, _SCORES))
            # Summed along the keys only at the end, since that passes between the warpgroups.
            totals = gl.full([ROWS, ROWS], 0.0, gl.float32, _SCORES)
            sums = gl.full([ROWS, SIZE], 0.0, gl.float32, _SUMS)
            to_come = 1
            while to_come > 0:
                # The shift gives 0. A constant index would have the queries' 32 descriptors kept in registers.
                now, queries = step & 1, _QUERIES + (step >> 31)
                mbarrier.wait(signals.index(_FILLED + now), step >> 1 & 1)
                scores = gl.full([ROWS, ROWS], 0.0, gl.float32, _SCORES)
                keys = tiles.index(now).permute((1, 0))
                scores = hopper.warpgroup_mma(tiles.index(queries), keys, scores, use_acc=False, is_async=True)
                if ROTARY_SIZE > 0:
                    rotary_keys = rotary_tiles.index(now).permute((1, 0))
                    scores = hopper.warpgroup_mma(rotary_tiles.index(queries), rotary_keys, scores, is_async=True)
                visible = presence.index(now).load(gl.SliceLayout(0, _SCORES)) != 0
                to_come = gl.max(remaining.index(now).load(_ANYWHERE), 0)
                scores = gl.where(visible[None, :], hopper.warpgroup_mma_wait(0, deps=[scores]) * scale, -INFINITY)

                new_top = gl.maximum(top, gl.max(scores, 1))
                weights, decay, top = shifted_exp(scores, new_top[:, None]), shifted_exp(top, new_top), new_top
                totals = totals * decay[:, None] + weights
                shared_weights.store(weights.to(tiles.dtype))
                sums *= _as_rows_of_sums(decay)
                _publish()
                mbarrier.arrive(signals.index(_QUERIES), pred=to_come == 0)
                sums = hopper.warpgroup_mma(shared_weights, tiles.index(now), sums)
                barrier()
                mbarrier.arrive(signals.index(now), pred=to_come > 0)
                step += 1

            heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))
            factor = conclude(lse, partial_states, sinks, token, slot, parts, heads, top, gl.sum(totals, 1), HEADS)
            # The results pass through the last tile of keys, to leave in whole rows.
            staged = tiles.index(~step & 1)
            staged.store((sums * _as_rows_of_sums(factor)).to(tiles.dtype))
            barrier()
            results = staged.load(_RESULTS)
            barrier()
            mbarrier.arrive(signals.index(~step & 1))
            rows = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, _RESULTS))[:, None]
            channels = gl.arange(0, SIZE, gl.SliceLayout(0, _RESULTS))[None, :]
            store_sums(out, partial_sums, token, slot, parts, rows, channels, results, HEADS, SIZE)


@gluon.jit
def _copy_rows(target: gl.shared_memory_descriptor, rows: tl.tensor, present: tl.tensor) -> None:
    """An absent row becomes zeros."""
    channels = gl.arange(0, target.shape[1], gl.SliceLayout(0, _VALUES))
    copy_to_shared(target, rows[:, None] + channels[None, :], present[:, None])
    hopper.async_copy.commit_group()


@gluon.jit
def _publish() -> None:
    """Lets both warpgroups' tensor cores read what any thread has put in shared memory."""
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _as_rows_of_sums(vector: tl.tensor) -> tl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, _SUMS), assert_trivial=True)[:, None]
