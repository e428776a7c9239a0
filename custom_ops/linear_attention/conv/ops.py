"""Registration and autograd of the causal convolution. The update is for inference, and has no gradients."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.linear_attention.conv import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import conv as fake

causal_conv1d = Op(fake.causal_conv1d, reference.causal_conv1d, launchers.causal_conv1d)
causal_conv1d_backward = Op(
    fake.causal_conv1d_backward, reference.causal_conv1d_backward, launchers.causal_conv1d_backward
)
causal_conv1d_update = Op(
    fake.causal_conv1d_update, reference.causal_conv1d_update, launchers.causal_conv1d_update, mutates=("history",)
)

DIFFERENTIABLE = ("x", "weight", "bias", "history")


@causal_conv1d.gradient(saves=(*DIFFERENTIABLE, "cu_seqlens"))
def _causal_conv1d_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    operands = (call.x, call.weight, call.bias, call.history, call.activation, call.cu_seqlens)
    return dict(zip(DIFFERENTIABLE, causal_conv1d_backward(grad, *operands), strict=True))
