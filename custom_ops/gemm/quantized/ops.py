"""Registration and autograd of the quantised products. The weights are frozen."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized import launchers, reference
from opweld.custom_ops.layers.glu.ops import gated_activation_backward
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import quantized as fake

dequantize = Op(fake.dequantize, reference.dequantize, launchers.dequantize)
quantized_linear = Op(fake.quantized_linear, reference.quantized_linear, launchers.quantized_linear)
quantized_linear_backward = Op(
    fake.quantized_linear_backward, reference.quantized_linear_backward, launchers.quantized_linear_backward
)
quantized_qkv = Op(fake.quantized_qkv, reference.quantized_qkv, launchers.quantized_qkv)
quantized_gate_up = Op(fake.quantized_gate_up, reference.quantized_gate_up, launchers.quantized_gate_up)

Gradients = dict[str, Tensor | None]


@quantized_linear.gradient(saves=("weight",), shapes=("x",))
def _linear_gradient(call: SimpleNamespace, grad: Tensor) -> Gradients:
    gradients: Gradients = {"bias": _summed_rows(grad) if "bias" in call.needs else None, "residual": grad}
    if "x" in call.needs and call.eps is None:
        gradients["x"] = quantized_linear_backward(grad, call.weight, call.layout, call.x_shape[-1])
    return gradients


@quantized_gate_up.gradient(saves=("x", "gate_weight", "up_weight", "gate_bias", "up_bias"))
def _gate_up_gradient(call: SimpleNamespace, grad: Tensor) -> Gradients:
    """The projections are computed again, which spares keeping a layer's two widest tensors."""
    if call.eps is not None:
        return {}
    x, layout, outputs, inputs = call.x, call.layout, call.outputs, call.x.shape[-1]
    if call.up_weight is None:
        gate, up = quantized_linear(x, call.gate_weight, layout, 2 * outputs).chunk(2, -1)
    else:
        gate, up, _ = quantized_qkv(x, call.gate_weight, call.up_weight, None, layout, [outputs, outputs])
    gate, up = (y if bias is None else (y + bias).to(y) for y, bias in ((gate, call.gate_bias), (up, call.up_bias)))
    grads = gated_activation_backward(grad, gate, up, call.activation, call.alpha, call.limit, call.up_offset)
    if call.up_weight is None:
        grad_x = quantized_linear_backward(torch.cat(grads, -1), call.gate_weight, layout, inputs)
    else:
        grad_x = quantized_linear_backward(grads[0], call.gate_weight, layout, inputs)
        grad_x = grad_x + quantized_linear_backward(grads[1], call.up_weight, layout, inputs)
    biases = zip(("gate_bias", "up_bias"), grads, strict=True)
    return {"x": grad_x} | {name: _summed_rows(each) for name, each in biases if name in call.needs}


def _summed_rows(grad: Tensor) -> Tensor:
    return grad.reshape(-1, grad.shape[-1]).sum(0)
