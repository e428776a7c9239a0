"""Registration and autograd of the layers that train in FP8."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.gemm.fp8 import launchers, reference
from opweld.custom_ops.layers.glu.ops import gated_activation_backward
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import fp8 as fake
from opweld.fake_impls.checks import accumulator_dtype

fp8_linear_forward = Op(fake.fp8_linear_forward, reference.fp8_linear_forward, launchers.fp8_linear_forward)
fp8_linear_backward = Op(fake.fp8_linear_backward, reference.fp8_linear_backward, launchers.fp8_linear_backward)

_PREFIXES = ("", "second_", "third_")


@fp8_linear_forward.gradient(
    saves=("x", "up", "transposed", "transposed_scales", *(f"{prefix}weight" for prefix in _PREFIXES)),
    outputs=("first", "second", "third", "transposed", "transposed_scales"),
    constant_outputs=("transposed", "transposed_scales"),
    saves_for={"up": "x"},
)
def _gradient(call: SimpleNamespace, *grads: Tensor | None) -> dict[str, Tensor | None]:
    """Each layer's product adds the input's gradient so far as its residual."""
    found: dict[str, Tensor | None] = {"x": None, "up": None}
    for prefix, grad in zip(_PREFIXES, grads, strict=False):
        weight, bias = f"{prefix}weight", f"{prefix}bias"
        if grad is None or getattr(call, weight) is None:
            found |= {weight: None, bias: None}
            continue
        wants_input, trains = not call.needs.isdisjoint(("x", "up")), weight in call.needs and call.keep_input
        kept = (call.transposed, call.transposed_scales) if trains else (None, None)
        grad_x, grad_weight = fp8_linear_backward(grad, getattr(call, weight), found["x"], *kept, wants_input)
        found["x"] = grad_x if wants_input else None
        wide = accumulator_dtype(grad)  # Under autocast, the bias is wider than its gradient.
        found[bias] = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=wide) if bias in call.needs else None
        if call.keep_input:
            found[weight] = grad_weight
    if call.up is not None and found["x"] is not None:
        found["x"], found["up"] = gated_activation_backward(
            found["x"], call.x, call.up, call.activation, 1.0, None, 0.0
        )
    return found
