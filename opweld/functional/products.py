"""The matrix product, and the products whose weights may be dense tensors or `QuantizedWeight`s."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import Checks
from opweld.functional import autocast
from opweld.quantized_weight import QuantizedWeight

_ops = torch.ops.opweld

Weight = Tensor | QuantizedWeight


def matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """As `torch.matmul`, then plus a bias for each column, then "relu", "gelu", "gelu_tanh", "silu" or "sigmoid"."""
    return _ops.matmul(autocast(input), autocast(other), None if bias is None else autocast(bias), activation)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, which is what a dense weight runs. A quantised one gets no gradient."""
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    _check_inputs("linear", x, weight)
    return _ops.quantized_linear(autocast(x), weight.data, weight.layout, weight.outputs, bias)


def linear_swiglu(x: Tensor, weight: Weight) -> Tensor:
    """`silu(gate) * up`, which are the first and the second half of `linear(x, weight)`."""
    if isinstance(weight, Tensor):
        return _ops.linear_swiglu(autocast(x), autocast(weight))
    _check_inputs("linear_swiglu", x, weight)
    if weight.outputs % 2:
        raise Checks("linear_swiglu", x.device).refuse("weight", f"of shape {list(weight.shape)}", "of even height")
    return _ops.quantized_gate_up(autocast(x), weight.data, None, weight.layout, weight.outputs // 2)


def group_gemm(x: Tensor, weight: Weight, sizes: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply each expert's run of rows of x by its `weight[e].T`, and add its bias."""
    if isinstance(weight, Tensor):
        return _ops.group_gemm(x, weight, sizes, bias)
    _check_inputs("group_gemm", x, weight)
    return _ops.quantized_group_gemm(x, weight.data, weight.layout, weight.outputs, sizes, bias)


def fused_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """Run each token through its gated experts, and sum the results with the routing weights."""
    rest = (topk_weights, topk_ids, b13, b2, activation, alpha, limit, up_offset, interleaved)
    if isinstance(w13, Tensor) and isinstance(w2, Tensor):
        return _ops.fused_moe(x, w13, w2, *rest)
    if isinstance(w13, Tensor) or isinstance(w2, Tensor):
        raise TypeError("opweld.fused_moe: one of w13 and w2 is quantised, but both must be, or neither")
    _check_inputs("fused_moe", x, w13)
    if (w13.outputs, w2.outputs) != (2 * w2.inputs, w13.inputs):
        shapes = f"of shape {list(w13.shape)} and w2 {list(w2.shape)}"
        raise Checks("fused_moe", x.device).refuse("w13", shapes, "[E, 2I, H] and [E, H, I]")
    return _ops.quantized_moe(x, w13.data, w2.data, w13.layout, w2.layout, w2.inputs, *rest)


def _check_inputs(name: str, x: Tensor, weight: QuantizedWeight) -> None:
    """The ops cannot tell widths apart that pack into the same number of tiles."""
    if x.dim() == 0 or x.shape[-1] != weight.inputs:
        raise Checks(name, x.device).refuse("x", f"of shape {list(x.shape)}", f"of shape [..., {weight.inputs}]")
