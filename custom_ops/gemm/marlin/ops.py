"""Registration and autograd of the marlin products."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.gemm.marlin import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import marlin as fake

marlin_w4a16 = Op(fake.marlin_w4a16, reference.marlin_w4a16, launchers.marlin_w4a16)
marlin_w8a16 = Op(fake.marlin_w8a16, reference.marlin_w8a16, launchers.marlin_w8a16)
marlin_backward = Op(fake.marlin_backward, reference.marlin_backward, launchers.marlin_backward)


@marlin_w4a16.gradient(saves=("weights", "scales", "zeros", "bias"))
@marlin_w8a16.gradient(saves=("weights", "scales", "bias"))
def _marlin_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    weight = (call.weights, call.scales, getattr(call, "zeros", None), call.group_size, call.format)
    gradients = {"inputs": marlin_backward(grad, *weight, call.batch_first)}
    if "bias" in call.needs:
        gradients["bias"] = grad.sum((0, 1) if call.bias.dim() == 1 else int(call.batch_first))
    return gradients
