"""Registration of the fused linear layers. Those for few rows are for inference, and have no gradients."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.gemm.linear import launchers, reference
from opweld.custom_ops.layers.glu.ops import gated_activation_backward
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import linear as fake

fused_linear = Op(fake.fused_linear, reference.fused_linear, launchers.fused_linear)
fused_qkv = Op(fake.fused_qkv, reference.fused_qkv, launchers.fused_qkv)
fused_gate_up = Op(fake.fused_gate_up, reference.fused_gate_up, launchers.fused_gate_up)
linear_swiglu = Op(fake.linear_swiglu, reference.linear_swiglu, launchers.linear_swiglu)


@linear_swiglu.gradient(saves=("x", "weight"))
def _linear_swiglu_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor | None]:
    """The projections are computed again, which spares keeping a layer's two widest tensors."""
    gate, up = (call.x @ call.weight.T).tensor_split(2, -1)
    both = torch.cat(gated_activation_backward(grad, gate, up, "silu", 1.0, None, 0.0), -1)
    rows = list(range(both.dim() - 1))
    grad_weight = torch.tensordot(both, call.x, (rows, rows)) if "weight" in call.needs else None
    return {"x": both @ call.weight, "weight": grad_weight}
