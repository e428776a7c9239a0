"""The online softmax, which meets its scores a block at a time. Every exponential is taken in base 2.

A row's state is its largest score so far (`row_max`), its sum of exponentials (`row_sum`), and in attention its
unnormalised output (`acc`). When the maximum rises, `alpha` rescales the other two.

TO_BASE_2 says in what units the scores are. It is 1 where log2(e) is already in them, which saves an instruction a
score. It is LOG2_E for natural units, and then multiplies only the distance from the maximum: a mask may hold its
dtype's minimum, which would overflow, and a large logit would be rounded at its own size.

Unlike `tl.exp`, these flush a subnormal to zero. That is lost in a `row_sum` of 1 or more anyway.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LN_2, LOG2_E
from opweld.custom_ops.common.tensor_cores import dot


@triton.jit
def _shift_of(row_max: tl.tensor) -> tl.tensor:
    """So that a row which has seen only -inf has exponentials of 0, and not NaN."""
    return tl.where(row_max == -INFINITY, 0.0, row_max)


@triton.jit
def shifted_exp(scores: tl.tensor, row_max: tl.tensor, TO_BASE_2: tl.constexpr) -> tl.tensor:
    return tl.exp2((scores - _shift_of(row_max)) * TO_BASE_2)


@triton.jit
def update_max(
    scores: tl.tensor, row_max: tl.tensor, TO_BASE_2: tl.constexpr, AXIS: tl.constexpr, KEEP_DIMS: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block's `p`, `alpha` and the new `row_max`, for callers that sum in their own way."""
    new_max = tl.maximum(row_max, tl.max(scores, AXIS, keep_dims=KEEP_DIMS))
    shift = _shift_of(new_max)
    p = tl.exp2((scores - (shift[:, None] if AXIS == 1 and not KEEP_DIMS else shift)) * TO_BASE_2)
    return p, shifted_exp(row_max, new_max, TO_BASE_2), new_max


@triton.jit
def online_softmax(
    scores: tl.tensor,
    scale: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    TO_BASE_2: tl.constexpr = 1.0,
    AXIS: tl.constexpr = 1,
    KEEP_DIMS: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """The block's `p`, `alpha`, and the new `row_max` and `row_sum`. AXIS and KEEP_DIMS are as in `tl.sum`.

    With a `scale` of None the scores are already scaled. A full block of attention may come with its `scale` in base 2
    instead, which must not be negative, and is folded into the exponential. Its state is then 1-D.
    """
    if scale is None:
        p, alpha, new_max = update_max(scores, row_max, TO_BASE_2, AXIS, KEEP_DIMS)
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        p, alpha = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    return p, alpha, new_max, row_sum * alpha + tl.sum(p, AXIS, keep_dims=KEEP_DIMS)


@triton.jit
def add_sink(
    row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor, TO_BASE_2: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`alpha`, `row_max` and `row_sum` after one more score, which has no value."""
    new_max = tl.maximum(row_max, sink)
    alpha = shifted_exp(row_max, new_max, TO_BASE_2)
    return alpha, new_max, row_sum * alpha + shifted_exp(sink, new_max, TO_BASE_2)


@triton.jit
def normalize(
    row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From a state in natural units: the factor that turns `acc` into the output, and the log-sum-exp."""
    alpha, saw_nothing = 1.0, row_sum == 0
    if sinks is not None:
        alpha, row_max, row_sum = add_sink(row_max, row_sum, tl.load(sinks + heads).to(tl.float32), LOG2_E)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return tl.where(saw_nothing, 0.0, alpha / row_sum), row_max + tl.log(row_sum)


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max, row_sum = tl.full((BLOCK_M,), -INFINITY, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    return row_max, row_sum, tl.zeros((BLOCK_M, BLOCK_D), tl.float32)


@triton.jit
def absorb_tile(
    state: tl.tuple,
    qk: tl.tensor,
    scale: tl.tensor,
    visible: tl.tensor,
    values: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state after one more block of keys, with `scale` in base 2. `visible` is None for a full block."""
    row_max, row_sum, acc = state
    if visible is None:
        p, alpha, row_max, row_sum = online_softmax(qk, scale, row_max, row_sum)
    else:
        p, alpha, row_max, row_sum = online_softmax(tl.where(visible, qk * scale, -INFINITY), None, row_max, row_sum)
    return row_max, row_sum, dot(p.to(values.dtype), values, PRECISION, acc * alpha[:, None])


@triton.jit
def absorb_last_tile(
    state: tl.tuple,
    qk: tl.tensor,
    scale: tl.tensor,
    visible: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`absorb_tile` for the first `count` keys of a block. A `p` of 0 would not hide a NaN in the padding."""
    present = tl.arange(0, values.shape[0]) < count
    shown = present[None, :] if visible is None else visible & present[None, :]
    return absorb_tile(state, qk, scale, shown, tl.where(present[:, None], values, 0.0), PRECISION)


@triton.jit
def finalize(state: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """From a state in base 2: the output and the natural log-sum-exp, or zero and -inf if a row has seen no key."""
    row_max, row_sum, acc = state
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc * (1 / row_sum)[:, None], (row_max + tl.log2(row_sum)) * LN_2
