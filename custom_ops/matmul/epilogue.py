"""The activation that a product applies to its float32 sums before it stores them."""

import triton
import triton.language as tl

from opweld.custom_ops.glu.gating import gated
from opweld.custom_ops.runtime.activation import activated


@triton.jit
def with_activation(sums: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        sums = tl.maximum(sums, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu" or ACTIVATION == "gelu_tanh":
        sums = gated(sums, 1.0, 1.0, None, 0.0, ACTIVATION)
    elif ACTIVATION is not None:
        sums, _ = activated(sums, ACTIVATION)
    return sums
