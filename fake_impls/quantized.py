"""Products with quantised weights. A weight is the `data` of a `QuantizedWeight`, beside its `layout` and `outputs`.

Where `eps` is given, the input is RMS-normalised first, with gain `weight_offset + norm_weight`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, empty
from opweld.fake_impls.dense import check_input
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.weight_layout import parse_layout

_MOST_FEATURES = 2**30


def dequantize(weight: Tensor, layout: str, outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
    """The dense weight that a packed one stands for."""
    checks = Checks("dequantize", weight.device)
    check_weight(checks, "weight", weight, layout, outputs, inputs, experts=weight.shape[:-2][:1])
    checks.dtype("dtype", dtype)
    return empty(weight, (*weight.shape[:-2], outputs, inputs), dtype)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    layout: str,
    outputs: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """`linear(rms_norm(x)) + residual` with a quantised weight. The norm and the residual are optional."""
    checks = check_input("quantized_linear", x, norm_weight, eps)
    out = _projected(checks, x, "", weight, layout, outputs, bias)
    checks.tensor("residual", residual, (x.dtype,), out.shape)
    return out


def quantized_linear_backward(grad: Tensor, weight: Tensor, layout: str, inputs: int) -> Tensor:
    """Gradient of quantized_linear for x."""
    checks = check_input("quantized_linear_backward", grad, None, None)
    check_weight(checks, "weight", weight, layout, grad.shape[-1], inputs)
    return empty(grad, (*grad.shape[:-1], inputs))


def quantized_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor | None,
    layout: str,
    outputs: Sequence[int],
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Two or three quantised linear layers on `rms_norm(x)` in one launch."""
    checks = check_input("quantized_qkv", x, norm_weight, eps)
    if v_weight is None and v_bias is not None:
        raise checks.refuse("v_weight", None, "given along with v_bias")
    if len(outputs) != (2 if v_weight is None else 3):
        raise checks.refuse("outputs", list(outputs), "one number for each weight")
    return (
        _projected(checks, x, "q_", q_weight, layout, outputs[0], q_bias),
        _projected(checks, x, "k_", k_weight, layout, outputs[1], k_bias),
        absent(x) if v_weight is None else _projected(checks, x, "v_", v_weight, layout, outputs[2], v_bias),
    )


def quantized_gate_up(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    layout: str,
    outputs: int,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """The gated activation of two quantised linear layers on `rms_norm(x)`. One weight may hold both, gate first."""
    checks = check_input("quantized_gate_up", x, norm_weight, eps)
    check_weight(checks, "gate_weight", gate_weight, layout, outputs * (2 if up_weight is None else 1), x.shape[-1])
    check_weight(checks, "up_weight", up_weight, layout, outputs, x.shape[-1])
    checks.tensor("gate_bias", gate_bias, shape=(outputs,))
    checks.tensor("up_bias", up_bias, shape=(outputs,))
    check_activation(checks, activation, alpha, limit)
    return empty(x, (*x.shape[:-1], outputs))


def check_weight(
    checks: Checks,
    name: str,
    weight: Tensor | None,
    layout: str,
    outputs: int,
    inputs: int,
    experts: Sequence[int | str] = (),
) -> None:
    checks.between(f"the number of {name}'s outputs", outputs, 1, _MOST_FEATURES)
    checks.between(f"the number of {name}'s inputs", inputs, 1, _MOST_FEATURES)
    checks.tensor(name, weight, (torch.uint8,), (*experts, *parse_layout(layout).shape(outputs, inputs)))


def _projected(
    checks: Checks, x: Tensor, prefix: str, weight: Tensor, layout: str, outputs: int, bias: Tensor | None
) -> Tensor:
    check_weight(checks, f"{prefix}weight", weight, layout, outputs, x.shape[-1])
    checks.tensor(f"{prefix}bias", bias, shape=(outputs,))
    return empty(x, (*x.shape[:-1], outputs))
