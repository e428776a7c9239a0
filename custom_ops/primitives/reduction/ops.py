"""Registration and autograd of sums and dot products."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.primitives.reduction import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import reduction as fake

sum = Op(fake.sum, reference.sum, launchers.sum)
dot = Op(fake.dot, reference.dot, launchers.dot)


@sum.gradient(shapes=("input",))
def _sum_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return {"input": grad.reshape(fake.summed_shape(call.input_shape, call.dim, True)).expand(call.input_shape)}


@dot.gradient(saves=("input", "tensor"))
def _dot_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    factors = {"input": call.tensor, "tensor": call.input}
    return {name: grad * factors[name].to(fake.default_dtype(factors[name])) for name in call.needs}
