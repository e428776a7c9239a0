"""The causal convolution. A program owns some channels of a span of one sequence's tokens."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, prefetch
from opweld.custom_ops.common.tiles import address_3d
from opweld.custom_ops.linear_attention.conv.window import (
    filtered,
    load_filter,
    load_reaches,
    load_tokens,
    load_window,
    slid,
)


@triton.jit
def place_of_program(
    width: tl.tensor, length: tl.tensor, span: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's sequence, its first token and its channels."""
    blocks, spans = tl.cdiv(width, CHANNELS), (length - 1) // span + 1
    run = tl.program_id(0) // blocks
    channels = (tl.program_id(0) % blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    return (run // spans).to(tl.int64), (run % spans).to(tl.int64) * span, channels


@triton.jit(do_not_specialize=["length", "span", "history_length", "slots"])
def convolve(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tuple,
    reaches: tl.tensor,
    state_indices: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    slots: tl.tensor,
    history_length: tl.tensor,
    ACTIVATION: tl.constexpr,
    SHIFTED_COLUMNS: tl.constexpr,
    ONE_DENSE_TILE: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With SHIFTED_COLUMNS, the history is updated that many columns at a time, and a span is a whole sequence."""
    sequence, first, channels = place_of_program(width, length, span, CHANNELS)
    inside = channels < width
    if ONE_DENSE_TILE:  # As constants, these let a channel's history be stored in one instruction.
        history, history_length = (history[0], history[1], SHIFTED_COLUMNS, 1), SHIFTED_COLUMNS
    if SHIFTED_COLUMNS is not None:
        prefetch(weight + tl.minimum(channels, width - 1) * TAPS, USE_GDC)
        if state_indices is None:
            prefetch(address_3d(history, sequence, tl.minimum(channels, width - 1), 0), USE_GDC)
    gdc_wait_and_launch(USE_GDC)

    slot, remembered, taken = sequence, inside, length
    if steps is not None:
        taken = tl.minimum(tl.maximum(tl.load(steps + sequence), 0), length)
    if state_indices is not None:
        slot = tl.load(state_indices + sequence)
        remembered = inside & (slot >= 0) & (slot < slots)
    window = load_window(x, history, sequence, slot, channels, first, inside, remembered, history_length, TAPS)
    factors, offset = load_filter(weight, bias, channels, inside, TAPS, PADDED_TAPS)

    end = tl.minimum(first + span, length)
    for token in range(first, end, TOKENS):
        count = tl.minimum(end - token, TOKENS).to(tl.int32)
        inputs = load_tokens(x, sequence, channels, token, count, inside, TOKENS)
        reach = load_reaches(reaches, token, count, TAPS, TOKENS)
        target = out + (sequence * length + token) * width + channels
        for STEP in tl.static_range(TOKENS):
            window = slid(window, inputs[STEP])
            total = filtered(window, factors, offset, reach[STEP], TAPS)
            tl.store(target, value_and_slope(total, ACTIVATION)[0], inside & (count > STEP))
            target += width

    if SHIFTED_COLUMNS is not None:
        _shift_history(history, x, sequence, slot, channels, taken, remembered, history_length, SHIFTED_COLUMNS)


@triton.jit
def _shift_history(
    history: tl.tuple,
    x: tl.tuple,
    sequence: tl.tensor,
    slot: tl.tensor,
    channels: tl.tensor,
    taken: tl.tensor,
    remembered: tl.tensor,
    history_length: tl.tensor,
    SHIFTED_COLUMNS: tl.constexpr,
) -> None:
    """Columns move towards the start, so going up from there overwrites none that is still to be read."""
    surviving = tl.maximum(history_length - taken, 0).to(tl.int32)
    older = address_3d(history, slot, channels[:, None], taken)
    newer = address_3d(x, sequence, channels[:, None], taken - history_length)
    for first_column in range(0, history_length, SHIFTED_COLUMNS):
        columns = first_column + tl.arange(0, SHIFTED_COLUMNS)[None, :]
        kept = remembered[:, None] & (columns < history_length)
        values = tl.load(older + columns.to(tl.int64) * history[3], kept & (columns < surviving), 0.0)
        values = tl.load(newer + columns.to(tl.int64) * x[3], kept & (columns >= surviving), values)
        tl.debug_barrier()  # Another thread may not yet have read what this one is about to overwrite.
        tl.store(address_3d(history, slot, channels[:, None], columns), values, kept)


@triton.jit(do_not_specialize=["length", "bound_count", "halvings"])
def find_reaches(
    reaches: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    bound_count: tl.tensor,
    halvings: tl.tensor,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Each token's distance from the start of its packed sequence, up to TAPS, by binary search."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    start, passed = tl.zeros((TOKENS,), tl.int64), tl.zeros((TOKENS,), tl.int32)
    for halving in range(halvings):
        candidate = passed + (1 << (halvings - 1 - halving))
        bound = tl.load(cu_seqlens + candidate - 1, candidate <= bound_count, 0)
        started = (candidate <= bound_count) & (bound <= tokens)
        start, passed = tl.where(started, tl.maximum(bound, 0), start), tl.where(started, candidate, passed)
    tl.store(reaches + tokens, tl.minimum(tokens - start, TAPS), tokens < length)
