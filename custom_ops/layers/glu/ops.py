"""Registration and autograd of the gated activations."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.layers.glu import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import glu as fake

gated_activation = Op(fake.gated_activation, reference.gated_activation, launchers.gated_activation)
gated_activation_backward = Op(
    fake.gated_activation_backward, reference.gated_activation_backward, launchers.gated_activation_backward
)


@gated_activation.gradient(saves=("gate", "up"))
def _gated_activation_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    gating = (call.activation, call.alpha, call.limit, call.up_offset)
    return dict(zip(("gate", "up"), gated_activation_backward(grad, call.gate, call.up, *gating), strict=True))
