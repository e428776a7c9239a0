"""Registration and autograd of the dense products. The fused layers are for inference alone."""

import math
from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import launchers, reference
from opweld.custom_ops.layers.glu.ops import gated_activation_backward
from opweld.custom_ops.primitives.elementwise.ops import activation_backward
from opweld.custom_ops.primitives.reduction import ops as reduction
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import dense as fake

matmul = Op(fake.matmul, reference.matmul, launchers.matmul)
fused_linear = Op(fake.fused_linear, reference.fused_linear, launchers.fused_linear)
fused_qkv = Op(fake.fused_qkv, reference.fused_qkv, launchers.fused_qkv)
fused_gate_up = Op(fake.fused_gate_up, reference.fused_gate_up, launchers.fused_gate_up)
linear_swiglu = Op(fake.linear_swiglu, reference.linear_swiglu, launchers.linear_swiglu)


@matmul.gradient(saves=("input", "other", "bias"))
def _matmul_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    """An activation's input is computed again, since forward never writes it."""
    a, b, gradients = call.input, call.other, {}
    if call.activation is not None:
        grad = activation_backward(grad, matmul(a, b, call.bias), call.activation)
    if b.dim() == 1:
        b, grad = b[:, None], grad[..., None]
    if a.dim() == 1:
        a, grad = a[None], grad[..., None, :]
    if "input" in call.needs:
        gradients["input"] = _gradient_for(a, grad, b.mT).reshape(call.input.shape)
    if "other" in call.needs:
        gradients["other"] = _gradient_for(b, a.mT, grad).reshape(call.other.shape)
    if "bias" in call.needs:
        gradients["bias"] = reduction.sum(grad, list(range(grad.dim() - 1)))
    return gradients


def _gradient_for(operand: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, summed over the batches that share `operand`, and transposed in memory if that is."""
    if operand.stride(-2) == 1 and operand.stride(-1) != 1:
        return _summed_product(b.mT, a.mT, operand).mT
    return _summed_product(a, b, operand)


def _summed_product(a: Tensor, b: Tensor, operand: Tensor) -> Tensor:
    """Those batches join the product's K, so their sum is neither stored nor rounded on the way."""
    rank = max(a.dim(), b.dim())
    a, b, operand = (each[(None,) * (rank - each.dim())] for each in (a, b, operand))
    shared = [dim for dim in range(rank - 2) if operand.shape[dim] == 1]
    own = [dim for dim in range(rank - 2) if dim not in shared]
    K = a.shape[-1] * math.prod(a.shape[dim] for dim in shared)
    a = a.permute(*own, -2, *shared, -1).reshape(*(a.shape[dim] for dim in own), a.shape[-2], K)
    b = b.permute(*own, *shared, -2, -1).reshape(*(b.shape[dim] for dim in own), K, b.shape[-1])
    return matmul(a, b)


@linear_swiglu.gradient(saves=("x", "weight"))
def _linear_swiglu_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor | None]:
    """The projections are computed again, which spares keeping a layer's two widest tensors."""
    gate, up = (call.x @ call.weight.T).tensor_split(2, -1)
    both = torch.cat(gated_activation_backward(grad, gate, up, "silu", 1.0, None, 0.0), -1)
    rows = list(range(both.dim() - 1))
    grad_weight = torch.tensordot(both, call.x, (rows, rows)) if "weight" in call.needs else None
    return {"x": both @ call.weight, "weight": grad_weight}
