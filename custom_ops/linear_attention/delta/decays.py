"""From g, or a sum of it, to the factor by which a state decays."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def decay_of(sums: tl.tensor) -> tl.tensor:
    """For sums from `chunks.load_gates`, and their differences. Those for true float32 products come in float64."""
    return precise_decay_of(sums) if sums.dtype == tl.float64 else tl.exp(sums)


@triton.jit
def _plain_decay_of(sums: tl.tensor) -> tl.tensor:
    return tl.exp(sums.to(tl.float32))


@interpreted_as(_plain_decay_of)
@triton.jit
def precise_decay_of(sums: tl.tensor) -> tl.tensor:
    """For a factor of float32 values. `tl.exp` rounds `sums * log2(e)`, which costs several ulps at a steep decay."""
    return libdevice.exp(sums.to(tl.float32))
