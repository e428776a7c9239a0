"""Registration and autograd of softmax."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.runtime.registration import Op
from opweld.custom_ops.softmax import launchers, reference
from opweld.fake_impls import softmax as fake

softmax = Op(fake.softmax, reference.softmax, launchers.softmax)
softmax_backward = Op(fake.softmax_backward, reference.softmax_backward, launchers.softmax_backward)


@softmax.gradient(saves=("output",), outputs=("output",))
def _softmax_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return {"input": softmax_backward(grad, call.output, call.dim)}
