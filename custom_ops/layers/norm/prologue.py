"""An RMS norm inside the matrix-vector product that follows it.

The product is linear, so it runs on `x * gain` and is scaled by the inverse deviation at the end. No program waits for
a reduction before it reads its weights. A `norm` is (gain, eps, offset of the gain). Without an eps it is no norm:
Triton cannot ask whether a tuple is None if the tuple holds a None.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.layers.norm.launchers import rms_norm
from opweld.custom_ops.runtime.launch import contiguous
from opweld.fake_impls.checks import empty

Norm = tuple[Tensor | None, float | None, float]

NO_NORM: Norm = (None, None, 0.0)


def norm_argument(weight: Tensor | None, eps: float | None, weight_offset: float) -> Norm:
    return contiguous(weight), eps, weight_offset


def normed_apart(x: Tensor, norm: Any) -> Tensor:
    """The norm as a launch of its own, for products on tensor cores, whose operands must be rounded after it."""
    if norm[1] is None:
        return x
    normed = empty(x)
    rms_norm(normed, x, *norm, False, None)
    return normed


@triton.jit
def load_gained(
    x: tl.tuple, norm: tl.tuple, row: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Some channels of a row times their gains, and the channels' squares."""
    values = load_float(address_2d(x, row, channels), channels < WIDTH)
    squares = values * values
    if norm[0] is not None:
        values *= load_float(norm[0] + channels, channels < WIDTH) + norm[2]
    return values, squares


@triton.jit
def inverse_deviation(squares: tl.tensor, norm: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    inverse = 1.0
    if norm[1] is not None:
        inverse = tl.rsqrt(tl.sum(squares) / WIDTH + norm[1])
    return inverse
