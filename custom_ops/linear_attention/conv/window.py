"""A window that slides along the tokens of some channels, so that each input is loaded and widened once.

A window is a tuple of float32 vectors, oldest first, one for each tap of the filter. Every kernel multiplies it by
`filtered`, which is why prefill and decode give the same bits.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d, load_float


@triton.jit
def load_filter(
    weight: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Each tap's factors, and the bias. The weight is read as one tile, since a column alone would not coalesce."""
    taps = tl.arange(0, PADDED_TAPS)[None, :]
    tile = load_float(weight + channels[:, None] * TAPS + taps, inside[:, None] & (taps < TAPS))
    offset = tl.zeros(channels.shape, tl.float32)
    if bias is not None:
        offset = load_float(bias + channels, inside)
    factors: tl.tuple = ()
    for TAP in tl.static_range(TAPS):
        factors += (tl.sum(tl.where(taps == TAP, tile, 0.0), 1),)
    return factors, offset


@triton.jit
def load_window(
    x: tl.tuple,
    history: tl.tuple,
    sequence: tl.tensor,
    slot: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    remembered: tl.tensor,
    history_length: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The window that token `first` slides into. The history is read only where `remembered` is true."""
    window: tl.tuple = (tl.zeros(channels.shape, tl.float32),)
    for TAP in tl.static_range(1, TAPS):
        token = first - TAPS + TAP
        values = tl.load(address_3d(x, sequence, channels, token), inside & (token >= 0), 0.0)
        if history is not None:
            values = tl.load(
                address_3d(history, slot, channels, history_length + token), remembered & (token < 0), values
            )
        window += (values.to(tl.float32),)
    return window


@triton.jit
def load_tokens(
    x: tl.tuple,
    sequence: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """`count` tokens and then zeros. They are loaded together, since a load cannot move ahead of a store."""
    pointers = address_3d(x, sequence, channels, first)
    tokens: tl.tuple = ()
    for STEP in tl.static_range(TOKENS):
        tokens += (tl.load(pointers, inside & (count > STEP), 0.0),)
        pointers += x[3]
    return tokens


@triton.jit
def load_reaches(
    reaches: tl.tensor, first: tl.tensor, count: tl.tensor, TAPS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """How many tokens back each token sees."""
    found: tl.tuple = ()
    for STEP in tl.static_range(TOKENS):
        if reaches is None:
            found += (tl.full((), TAPS, tl.int32),)
        else:
            found += (tl.load(reaches + first + STEP, count > STEP, 0),)
    return found


@triton.jit
def slid(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    return window[1:] + (newest.to(tl.float32),)  # noqa: RUF005  (Triton cannot unpack into a tuple)


@triton.jit
def filtered(window: tl.tuple, factors: tl.tuple, offset: tl.tensor, reach: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    total = offset
    for TAP in tl.static_range(TAPS):
        total = tl.fma(factors[TAP], tl.where(reach >= TAPS - 1 - TAP, window[TAP], 0.0), total)
    return total
