"""Registration and autograd of the elementwise ops."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.primitives.elementwise import launchers, reference
from opweld.custom_ops.primitives.elementwise.curvature import curvature
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import elementwise as fake
from opweld.fake_impls.checks import Checks, accumulator_dtype

add = Op(fake.add, reference.add, launchers.add)
activation = Op(fake.activation, reference.activation, launchers.activation)
activation_backward = Op(fake.activation_backward, reference.activation_backward, launchers.activation_backward)
transpose = Op(fake.transpose, reference.transpose, launchers.transpose)


@add.gradient()
def _add_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    # Autograd itself sums a gradient over what was broadcast, and casts it to its argument's dtype.
    return {"input": grad, "other": grad * call.alpha if call.alpha != 1 and "other" in call.needs else grad}


@activation.gradient(saves=("input",))
def _activation_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return {"input": activation_backward(grad, call.input, call.function)}


@activation_backward.gradient(saves=("grad", "input"))
def _activation_backward_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    gradients = {"grad": activation_backward(grad, call.input, call.function)}
    if "input" in call.needs:
        gradients["input"] = curvature(call.input.to(accumulator_dtype(call.input)), call.function) * call.grad * grad
    return gradients


@transpose.gradient()
def _transpose_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    return {"input": transpose(grad, call.dim0, call.dim1)}


@composite
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)` of floats or integers, as `torch.relu`, in a new contiguous tensor."""
    return activation(input, "relu")


@composite
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """GELU of `input`, as torch's, in a new contiguous tensor. `approximate` is "none" or "tanh"."""
    Checks("gelu", input.device).choice("approximate", approximate, ("none", "tanh"))
    return activation(input, "gelu_tanh" if approximate == "tanh" else "gelu")


@composite
def silu(input: Tensor) -> Tensor:
    """`input * sigmoid(input)`, as `torch.nn.functional.silu`, in a new contiguous tensor."""
    return activation(input, "silu")


@composite
def swish(input: Tensor) -> Tensor:
    """Another name for `silu`: `input * sigmoid(input)`."""
    return silu(input)


@composite
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`, as `torch.sigmoid`, in a new contiguous tensor. Integers give the default dtype."""
    is_whole = not (input.is_floating_point() or input.is_complex())
    return activation(input.to(torch.get_default_dtype()) if is_whole else input, "sigmoid")
