"""Registration and autograd of softmax."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.primitives.softmax import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import softmax as fake
from opweld.fake_impls.checks import accumulator_dtype

softmax = Op(fake.softmax, reference.softmax, launchers.softmax)
softmax_backward = Op(fake.softmax_backward, reference.softmax_backward, launchers.softmax_backward)


@softmax.gradient(saves=("output",), outputs=("output",))
def _softmax_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return {"input": softmax_backward(grad, call.output, call.dim)}


@softmax_backward.gradient(saves=("grad", "output"))
def _softmax_backward_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    weights, first, second = (each.to(accumulator_dtype(call.output)) for each in (call.output, call.grad, grad))
    first_mean, second_mean = ((weights * each).sum(call.dim, keepdim=True) for each in (first, second))
    return {
        "grad": softmax_backward(grad, call.output, call.dim),
        "output": second * (first - first_mean) - first * second_mean,
    }
