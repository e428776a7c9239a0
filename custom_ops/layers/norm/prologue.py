"""An RMS norm inside the matrix-vector product that follows it.

The product is linear, so it runs on `x * weight` and is scaled by rstd at the end. No program waits for a reduction
before it reads its weights. A `norm` is (weight, eps, weight_offset). Without an eps it is no norm: Triton cannot ask
whether a tuple is None if the tuple holds a None.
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
def load_weighted(
    x: tl.tuple, norm: tl.tuple, row: tl.tensor, offs_k: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Some channels of a row times the norm's weight, and the channels' squares."""
    values = load_float(address_2d(x, row, offs_k), offs_k < K)
    squares = values * values
    if norm[0] is not None:
        values *= load_float(norm[0] + offs_k, offs_k < K) + norm[2]
    return values, squares


@triton.jit
def compute_rstd(squares: tl.tensor, norm: tl.tuple, K: tl.constexpr) -> tl.tensor:
    return 1.0 if norm[1] is None else tl.rsqrt(tl.sum(squares) / K + norm[1])
