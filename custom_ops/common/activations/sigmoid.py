"""SiLU and the sigmoid in few instructions, for kernels that move only 4 or 6 bytes for each value."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def _divide_one_by(x: tl.tensor) -> tl.tensor:
    return 1 / x


@interpreted_as(_divide_one_by)
@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Within one unit in the last place, like a division, but without its scaling for subnormal results."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The function's value and its slope. ACTIVATION is "silu", "sigmoid", or None for the identity."""
    if ACTIVATION is None:
        value, slope = x, 1.0
    else:
        value = _reciprocal(1 + tl.exp2(x * -LOG2_E))
        slope = value * (1 - value)
        if ACTIVATION == "silu":
            value, slope = x * value, value + x * slope
    return value, slope
