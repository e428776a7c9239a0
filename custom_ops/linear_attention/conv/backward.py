"""Gradients of the causal convolution, in one pass that computes its sums again.

An input's gradient is complete only when it leaves the window, so a program runs TAPS - 1 tokens past its span.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.linear_attention.conv.forward import place_of_program
from opweld.custom_ops.linear_attention.conv.window import (
    filtered,
    load_filter,
    load_reaches,
    load_tokens,
    load_window,
    slid,
)


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """An unwanted product is left out: a factor of 0 would let a NaN through from the next sequence."""
    return tl.where(wanted, tl.fma(left, right, total), total)


@triton.jit(do_not_specialize=["length", "span", "history_length"])
def convolve_backward(
    grad_x: tl.tensor,
    grad_history: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tuple,
    reaches: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    history_length: tl.tensor,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The parameters' gradients are left as one row of partial sums for each span."""
    LAG: tl.constexpr = TAPS - 1
    sequence, first, channels = place_of_program(width, length, span, CHANNELS)
    inside = channels < width
    window = load_window(x, history, sequence, sequence, channels, first, inside, inside, history_length, TAPS)
    factors, offset = load_filter(weight, bias, channels, inside, TAPS, PADDED_TAPS)
    zeros = tl.zeros((CHANNELS,), tl.float32)
    grad_window, grad_factors, grad_offset = (zeros,) * TAPS, (zeros,) * TAPS, zeros

    own_count = tl.minimum(length - first, span).to(tl.int32)
    for done in range(0, own_count + LAG, TOKENS):
        token = first + done
        count = tl.minimum(length - token, TOKENS).to(tl.int32)
        inputs = load_tokens(x, sequence, channels, token, count, inside, TOKENS)
        grads = load_tokens(grad, sequence, channels, token, count, inside, TOKENS)
        reach = load_reaches(reaches, token, count, TAPS, TOKENS)
        target = grad_x + (sequence * length + token - LAG) * width + channels
        for STEP in tl.static_range(TOKENS):
            window = slid(window, inputs[STEP])
            slope = value_and_slope(filtered(window, factors, offset, reach[STEP], TAPS), ACTIVATION)[1]
            grad_total = tl.where(count > STEP, grads[STEP].to(tl.float32) * slope, 0.0)
            owned = done + STEP < own_count
            grad_offset += tl.where(owned, grad_total, 0.0)
            grad_window, grad_factors = _add_gradients(
                slid(grad_window, zeros), grad_factors, grad_total, window, factors, reach[STEP], owned, TAPS
            )

            leaving = done + STEP - LAG
            tl.store(target, grad_window[0], inside & (leaving >= 0) & (leaving < own_count))
            target += width
            if history is not None and STEP < LAG:
                column = grad_history + (sequence * width + channels) * history_length + history_length + STEP - LAG
                tl.store(column, grad_window[0], inside & (token == 0))

    partial = (tl.program_id(0) // tl.cdiv(width, CHANNELS)).to(tl.int64) * width + channels
    for TAP in tl.static_range(TAPS):
        tl.store(weight_partials + partial * TAPS + TAP, grad_factors[TAP], inside)
    if bias is not None:
        tl.store(bias_partials + partial, grad_offset, inside)


@triton.jit
def _add_gradients(
    grad_window: tl.tuple,
    grad_factors: tl.tuple,
    grad_total: tl.tensor,
    window: tl.tuple,
    factors: tl.tuple,
    reach: tl.tensor,
    owned: tl.tensor,
    TAPS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Both gradients with one token's share added. That of the factors is added by the token's owner alone."""
    of_window: tl.tuple = ()
    of_factors: tl.tuple = ()
    for TAP in tl.static_range(TAPS):
        seen = reach >= TAPS - 1 - TAP
        of_window += (add_product(grad_window[TAP], grad_total, factors[TAP], seen),)
        of_factors += (add_product(grad_factors[TAP], grad_total, window[TAP], seen & owned),)
    return of_window, of_factors
