"""A window that slides along the tokens of some channels, so that each input is loaded and widened once.

A window is a tuple of float32 vectors, oldest first, one for each tap of the filter. Every kernel multiplies it by
`apply_filter`, which is why prefill and decode give the same bits.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d, load_float


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor, offs_d: tl.tensor, mask: tl.tensor, W: tl.constexpr, BLOCK_W: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Each tap's weights, and the bias. The weight is read as one tile, since a column alone would not coalesce."""
    offs_w = tl.arange(0, BLOCK_W)[None, :]
    tile = load_float(weight + offs_d[:, None] * W + offs_w, mask[:, None] & (offs_w < W))
    b = tl.zeros(offs_d.shape, tl.float32)
    if bias is not None:
        b = load_float(bias + offs_d, mask)
    w: tl.tuple = ()
    for TAP in tl.static_range(W):
        w += (tl.sum(tl.where(offs_w == TAP, tile, 0.0), 1),)
    return w, b


@triton.jit
def load_window(
    x: tl.tuple,
    history: tl.tuple,
    i_b: tl.tensor,
    slot: tl.tensor,
    offs_d: tl.tensor,
    start_t: tl.tensor,
    mask: tl.tensor,
    state_mask: tl.tensor,
    state_len: tl.tensor,
    W: tl.constexpr,
) -> tl.tuple:
    """The window that token `start_t` slides into. The history is read only where `state_mask` is true."""
    window: tl.tuple = (tl.zeros(offs_d.shape, tl.float32),)
    for TAP in tl.static_range(1, W):
        token = start_t - W + TAP
        values = tl.load(address_3d(x, i_b, offs_d, token), mask & (token >= 0), 0.0)
        if history is not None:
            values = tl.load(address_3d(history, slot, offs_d, state_len + token), state_mask & (token < 0), values)
        window += (values.to(tl.float32),)
    return window


@triton.jit
def load_tokens(
    x: tl.tuple,
    i_b: tl.tensor,
    offs_d: tl.tensor,
    start_t: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tuple:
    """`count` tokens and then zeros. They are loaded together, since a load cannot move ahead of a store."""
    pointers = address_3d(x, i_b, offs_d, start_t)
    tokens: tl.tuple = ()
    for STEP in tl.static_range(BLOCK_T):
        tokens += (tl.load(pointers, mask & (count > STEP), 0.0),)
        pointers += x[3]
    return tokens


@triton.jit
def load_positions(
    positions: tl.tensor, start_t: tl.tensor, count: tl.tensor, W: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """Each token's position in its sequence, up to W, which is how many tokens back it sees."""
    found: tl.tuple = ()
    for STEP in tl.static_range(BLOCK_T):
        if positions is None:
            found += (tl.full((), W, tl.int32),)
        else:
            found += (tl.load(positions + start_t + STEP, count > STEP, 0),)
    return found


@triton.jit
def slide(window: tl.tuple, newest: tl.tensor) -> tl.tuple:
    return window[1:] + (newest.to(tl.float32),)  # noqa: RUF005  (Triton cannot unpack into a tuple)


@triton.jit
def apply_filter(window: tl.tuple, w: tl.tuple, b: tl.tensor, position: tl.tensor, W: tl.constexpr) -> tl.tensor:
    acc = b
    for TAP in tl.static_range(W):
        acc = tl.fma(w[TAP], tl.where(position >= W - 1 - TAP, window[TAP], 0.0), acc)
    return acc
