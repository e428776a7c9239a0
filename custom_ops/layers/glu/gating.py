"""The gate function and its derivatives, on float32 tiles. The expert GEMMs use them too."""

import math
from typing import Any

import triton
import triton.language as tl

from opweld.custom_ops.runtime.torch_internals import clamp_passes_gradient_at_bound

_INVERSE_SQRT_2 = tl.constexpr(math.sqrt(0.5))
_NORMAL_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(y)) / 2 is sigmoid(2y), so GELU's tanh form is a sigmoid of this cubic.
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
# Below this, torch's 1 + tanh(y) is exactly 0. Ours must be too, to make NaN of an infinite factor as torch does.
_GELU_SHUT = tl.constexpr(-24.0)

# A 16-bit value often equals the limit exactly, so its gradient must follow the installed torch.
_LIMIT_IS_WITHIN = tl.constexpr(clamp_passes_gradient_at_bound())


def gating_arguments(activation: str, alpha: float, limit: float | None, up_offset: float) -> dict[str, Any]:
    """The kernel arguments that select a gate function."""
    return {"alpha": alpha, "limit": limit, "up_offset": up_offset, "ACTIVATION": activation}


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
def _openness(gate: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Every activation is `gate * openness`. Returns that factor, and its derivative."""
    if ACTIVATION == "gelu":
        openness = 0.5 + 0.5 * tl.erf(gate * _INVERSE_SQRT_2)
        slope = _NORMAL_DENSITY * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "gelu_tanh":
        cubic = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)
        openness = tl.where(cubic < _GELU_SHUT, 0.0, tl.sigmoid(cubic))
        tail = tl.sigmoid(-tl.abs(cubic))  # Near 1, `1 - openness` has few bits left, and the cubic's slope is steep.
        slope = tail * (1 - tail) * (GELU_LINEAR + 3 * GELU_CUBIC * gate * gate)
    else:
        openness = tl.sigmoid(alpha * gate)
        slope = openness * (1 - openness) * alpha
    return openness, slope


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    gate, up = _clamp(gate, up, limit)
    openness, _ = _openness(gate, alpha, ACTIVATION)
    return gate * openness * (up + up_offset)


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
    openness, slope = _openness(clamped_gate, alpha, ACTIVATION)
    grad_gate = grad * (clamped_up + up_offset) * (openness + clamped_gate * slope)
    grad_up = grad * clamped_gate * openness
    if limit is not None:
        grad_gate = tl.where(_is_within(gate, limit), grad_gate, 0.0)
        grad_up = tl.where(_is_within(tl.abs(up), limit), grad_up, 0.0)
    return grad_gate, grad_up
