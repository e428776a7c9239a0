"""Gradients of the causal convolution, in one pass that computes its sums again.

An input's gradient is complete only when it leaves the window, so a program runs W - 1 tokens past its span.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.linear_attention.conv.forward import locate_span
from opweld.custom_ops.linear_attention.conv.window import (
    apply_filter,
    load_filter,
    load_positions,
    load_tokens,
    load_window,
    slide,
)


@triton.jit
def add_product(acc: tl.tensor, left: tl.tensor, right: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """An unwanted product is left out: a factor of 0 would let a NaN through from the next sequence."""
    return tl.where(wanted, tl.fma(left, right, acc), acc)


@triton.jit(do_not_specialize=["T", "span", "state_len"])
def causal_conv1d_backward(
    grad_x: tl.tensor,
    grad_history: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tuple,
    positions: tl.tensor,
    D: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    state_len: tl.tensor,
    ACTIVATION: tl.constexpr,
    W: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """The parameters' gradients are left as one row of partial sums for each span."""
    LAG: tl.constexpr = W - 1
    i_b, start_t, offs_d = locate_span(D, T, span, BLOCK_D)
    mask = offs_d < D
    window = load_window(x, history, i_b, i_b, offs_d, start_t, mask, mask, state_len, W)
    w, b = load_filter(weight, bias, offs_d, mask, W, BLOCK_W)
    zeros = tl.zeros((BLOCK_D,), tl.float32)
    grad_window, dw_acc, db_acc = (zeros,) * W, (zeros,) * W, zeros

    own_count = tl.minimum(T - start_t, span).to(tl.int32)
    for done in range(0, own_count + LAG, BLOCK_T):
        token = start_t + done
        count = tl.minimum(T - token, BLOCK_T).to(tl.int32)
        inputs = load_tokens(x, i_b, offs_d, token, count, mask, BLOCK_T)
        grads = load_tokens(grad, i_b, offs_d, token, count, mask, BLOCK_T)
        position = load_positions(positions, token, count, W, BLOCK_T)
        target = grad_x + (i_b * T + token - LAG) * D + offs_d
        for STEP in tl.static_range(BLOCK_T):
            window = slide(window, inputs[STEP])
            slope = value_and_slope(apply_filter(window, w, b, position[STEP], W), ACTIVATION)[1]
            grad_acc = tl.where(count > STEP, grads[STEP].to(tl.float32) * slope, 0.0)
            owned = done + STEP < own_count
            db_acc += tl.where(owned, grad_acc, 0.0)
            grad_window, dw_acc = _add_gradients(
                slide(grad_window, zeros), dw_acc, grad_acc, window, w, position[STEP], owned, W
            )

            leaving = done + STEP - LAG
            tl.store(target, grad_window[0], mask & (leaving >= 0) & (leaving < own_count))
            target += D
            if history is not None and STEP < LAG:
                column = grad_history + (i_b * D + offs_d) * state_len + state_len + STEP - LAG
                tl.store(column, grad_window[0], mask & (token == 0))

    partial = (tl.program_id(0) // tl.cdiv(D, BLOCK_D)).to(tl.int64) * D + offs_d
    for TAP in tl.static_range(W):
        tl.store(weight_partials + partial * W + TAP, dw_acc[TAP], mask)
    if bias is not None:
        tl.store(bias_partials + partial, db_acc, mask)


@triton.jit
def _add_gradients(
    grad_window: tl.tuple,
    dw_acc: tl.tuple,
    grad_acc: tl.tensor,
    window: tl.tuple,
    w: tl.tuple,
    position: tl.tensor,
    owned: tl.tensor,
    W: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Both gradients with one token's share added. That of the weights is added by the token's owner alone."""
    new_grad_window: tl.tuple = ()
    new_dw_acc: tl.tuple = ()
    for TAP in tl.static_range(W):
        seen = position >= W - 1 - TAP
        new_grad_window += (add_product(grad_window[TAP], grad_acc, w[TAP], seen),)
        new_dw_acc += (add_product(dw_acc[TAP], grad_acc, window[TAP], seen & owned),)
    return new_grad_window, new_dw_acc
