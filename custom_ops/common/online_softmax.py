"""A softmax in base 2 that meets its scores a tile at a time.

A row's state is its largest score so far, its sum of weights, and its weighted sum of values.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LN_2
from opweld.custom_ops.common.tensor_cores import dot


@triton.jit
def online_softmax(scores: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tile's weights, the factor by which earlier weights decay, and the new `top` and `total`.

    A tile that hides nothing comes with its `scale`, which must not be negative, and is folded into the exponential.
    With None the scores are already scaled, and a row may have seen only -inf.
    """
    if scale is None:
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == -INFINITY, 0.0, new_top)
        weights = tl.exp2(scores - base[:, None])
    else:
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        base = new_top
        weights = tl.exp2(scores * scale - base[:, None])
    decay = tl.exp2(top - base)
    return weights, decay, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), -INFINITY, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def absorb_tile(
    state: tl.tuple,
    products: tl.tensor,
    scale: tl.tensor,
    visible: tl.tensor,
    values: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state after one more tile of keys. `visible` is None if the tile hides nothing."""
    top, total, weighted = state
    if visible is None:
        weights, decay, top, total = online_softmax(products, scale, top, total)
    else:
        weights, decay, top, total = online_softmax(tl.where(visible, products * scale, -INFINITY), None, top, total)
    return top, total, dot(weights.to(values.dtype), values, PRECISION, weighted * decay[:, None])


@triton.jit
def absorb_last_tile(
    state: tl.tuple,
    products: tl.tensor,
    scale: tl.tensor,
    visible: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`absorb_tile` for the first `count` keys of a tile. A weight of 0 would not hide a NaN in the padding."""
    present = tl.arange(0, values.shape[0]) < count
    shown = present[None, :] if visible is None else visible & present[None, :]
    return absorb_tile(state, products, scale, shown, tl.where(present[:, None], values, 0.0), PRECISION)


@triton.jit
def finalize(state: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The output and the natural log-sum-exp: zero and -inf in a row that has seen no key."""
    top, total, weighted = state
    total = tl.where(total == 0, 1.0, total)
    return weighted * (1 / total)[:, None], (top + tl.log2(total)) * LN_2
