"""Registration and autograd of the linear layer with its cross-entropy."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.layers.cross_entropy import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import cross_entropy as fake

linear_cross_entropy_forward = Op(
    fake.linear_cross_entropy_forward, reference.linear_cross_entropy_forward, launchers.linear_cross_entropy_forward
)
linear_cross_entropy_backward = Op(
    fake.linear_cross_entropy_backward, reference.linear_cross_entropy_backward, launchers.linear_cross_entropy_backward
)


@linear_cross_entropy_forward.gradient(
    saves=("lse", "first_slice", "x", "weight", "target", "bias"),
    outputs=("losses", "lse", "first_slice"),
    constant_outputs=("lse", "first_slice"),
)
def _linear_cross_entropy_gradient(call: SimpleNamespace, grad: Tensor, *_: None) -> dict[str, Tensor]:
    grads = linear_cross_entropy_backward(
        *(grad, call.lse, call.first_slice, call.x, call.weight, call.target, call.bias),
        *(call.ignore_index, call.label_smoothing, call.logit_scale, call.softcap),
        *("x" in call.needs, "weight" in call.needs),
    )
    return dict(zip(("x", "weight", "bias"), grads, strict=True))
