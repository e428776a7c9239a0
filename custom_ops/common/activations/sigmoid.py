"""The sigmoid, which is also the distribution function of SiLU."""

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
def sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. FAST takes an instruction less, and flushes a subnormal value to zero."""
    power = tl.exp2(x * -LOG2_E)
    value = _reciprocal(1 + power) if FAST else 0.25 * _reciprocal(tl.fma(power, 0.25, 0.25))
    return value, value * (1 - value)
