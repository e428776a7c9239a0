"""Gated linear units and their gradients, on float32 tiles: SwiGLU and GeGLU, with an optional clamp."""

from typing import Any

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.gelu import gelu_cdf
from opweld.custom_ops.common.activations.sigmoid import sigmoid
from opweld.custom_ops.runtime.torch_internals import clamp_passes_gradient_at_bound

# Below this, torch's 1 + erf(y) is exactly 0. Ours must be too, to make NaN of an infinite `up` as torch does.
_MIN_NORMAL_CDF = tl.constexpr(2.0**-26)
# A 16-bit value often equals the limit exactly, so its gradient must follow the installed torch.
_LIMIT_IS_WITHIN = tl.constexpr(clamp_passes_gradient_at_bound())


def gating_arguments(activation: str, alpha: float, limit: float | None, up_offset: float) -> dict[str, Any]:
    """The kernel arguments that select a gate function. An epilogue is bound by instructions, and None takes none."""
    return {
        "alpha": None if alpha == 1 else alpha,
        "limit": limit,
        "up_offset": up_offset or None,
        "ACTIVATION": activation,
    }


NO_GATING = dict.fromkeys(gating_arguments("silu", 1.0, None, 0.0))


@triton.jit
def _is_within(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return x <= limit if _LIMIT_IS_WITHIN else x < limit


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if limit is not None:
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate, up


@triton.jit
def _cdf(gate: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each of these activations is `gate * cdf(gate)`. Returns that factor, and its derivative."""
    if ACTIVATION == "silu":
        cdf, pdf = sigmoid(gate if alpha is None else alpha * gate, FAST=False)
        pdf = pdf if alpha is None else alpha * pdf
    else:
        cdf, pdf = gelu_cdf(gate, ACTIVATION)
        if ACTIVATION == "gelu":
            cdf = tl.where(cdf < _MIN_NORMAL_CDF, 0.0, cdf)
    return cdf, pdf


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    gate, up = _clamp(gate, up, limit)
    return gate * _cdf(gate, alpha, ACTIVATION)[0] * (up if up_offset is None else up + up_offset)


@triton.jit
def gated_gradients(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    clamped_gate, clamped_up = _clamp(gate, up, limit)
    cdf, pdf = _cdf(clamped_gate, alpha, ACTIVATION)
    grad_gate = grad * (clamped_up if up_offset is None else clamped_up + up_offset) * (cdf + clamped_gate * pdf)
    grad_up = grad * clamped_gate * cdf
    if limit is not None:
        grad_gate = tl.where(_is_within(gate, limit), grad_gate, 0.0)
        grad_up = tl.where(_is_within(tl.abs(up), limit), grad_up, 0.0)
    return grad_gate, grad_up
