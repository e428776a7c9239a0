"""Products of 8-bit codes on the tensor cores, with their scales and the dense layers' epilogues."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, absent, broadcasts_over_rows, empty
from opweld.fake_impls.elementwise import FUNCTIONS
from opweld.fake_impls.experts import MAX_EXPERTS, check_pair_count
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.quantize import E4M3, blocks_in, check_static_scale, empty_rows

CODES = (E4M3, torch.int8)
# Past this, a sum of int8 products could overflow.
_MOST_INT8_INPUTS = 2**17 - 1


def scaled_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """`residual + gate * activation(linear(x * x_scales, weight * weight_scales, bias))` in FP8 or int8.

    FP8 sums are carried over to float32 after every 128 inputs, and int8 sums are exact. Before sm_89, and for a
    float32 result, FP8 codes are multiplied in 16 bits. It has no gradients.

    Args:
        x, weight: [..., inputs] and [outputs, inputs], both `float8_e4m3fn` or both int8.
        x_scales: float32, as from `quantize_rows`: [..., 1], or for FP8 [..., ceil(inputs / 128)], or one number.
        weight_scales: float32: [outputs, 1], or for FP8 [ceil(outputs / 128), ceil(inputs / 128)], or one number.
        out_dtype: Of the result, [..., outputs].
        bias, residual, activation, gate: As in `fused_linear`.
    """
    checks = _check_input("scaled_linear", x, x_scales, out_dtype)
    out = empty(x, _check_layer(checks, x, "", weight, weight_scales, bias), out_dtype)
    checks.tensor("residual", residual, (out_dtype,), out.shape)
    if activation is not None:
        checks.choice("activation", activation, FUNCTIONS)
    checks.tensor("gate", gate)
    if gate is not None and not broadcasts_over_rows(gate, out):
        raise checks.refuse("gate", f"of shape {list(gate.shape)}", f"rows that broadcast to {list(out.shape)}")
    return out


def scaled_qkv(
    x: Tensor,
    x_scales: Tensor,
    q_weight: Tensor,
    q_scales: Tensor,
    k_weight: Tensor,
    k_scales: Tensor,
    v_weight: Tensor | None,
    v_scales: Tensor | None,
    out_dtype: torch.dtype,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Two or three `scaled_linear` layers on one input. On Hopper they share a launch, if they are scaled alike.

    Returns:
        `(q, k, v)`, each [..., outputs]. Without `v_weight`, v is empty.
    """
    checks = _check_input("scaled_qkv", x, x_scales, out_dtype)
    q = empty(x, _check_layer(checks, x, "q_", q_weight, q_scales, q_bias), out_dtype)
    k = empty(x, _check_layer(checks, x, "k_", k_weight, k_scales, k_bias), out_dtype)
    if not _is_given(checks, "v_", v_weight, v_scales, v_bias):
        return q, k, absent(x, out_dtype)
    return q, k, empty(x, _check_layer(checks, x, "v_", v_weight, v_scales, v_bias), out_dtype)


def scaled_gate_up(
    x: Tensor,
    x_scales: Tensor,
    gate_weight: Tensor,
    gate_scales: Tensor,
    up_weight: Tensor,
    up_scales: Tensor,
    out_dtype: torch.dtype,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """The gated activation of two `scaled_linear` layers, whose weights and scales have the same shapes.

    `activation`, `alpha`, `limit` and `up_offset` are those of `gated_activation`.
    """
    checks = _check_input("scaled_gate_up", x, x_scales, out_dtype)
    shape = _check_layer(checks, x, "gate_", gate_weight, gate_scales, gate_bias)
    _check_up(checks, gate_weight, gate_scales, up_weight, up_scales, up_bias)
    check_activation(checks, activation, alpha, limit)
    return empty(x, shape, out_dtype)


def scaled_linear_quantize(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    up_weight: Tensor | None,
    up_scales: Tensor | None,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    static_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scaled_linear`, or with an up layer `scaled_gate_up`, whose result leaves as FP8 for the next product.

    The result is rounded to `out_dtype`, and then as by `quantize_rows` in the format "fp8-block128". A `static_scale`
    takes the place of each block's own.

    Returns:
        `(codes, scales)`, [..., outputs] and [..., ceil(outputs / 128)].
    """
    checks = _check_input("scaled_linear_quantize", x, x_scales, out_dtype)
    shape = _check_layer(checks, x, "", weight, weight_scales, bias)
    if _is_given(checks, "up_", up_weight, up_scales, up_bias):
        _check_up(checks, weight, weight_scales, up_weight, up_scales, up_bias)
        check_activation(checks, str(activation), alpha, limit)
    elif (alpha, limit, up_offset) != (1, None, 0):
        raise checks.refuse("up_weight", None, "given along with alpha, limit or up_offset")
    elif activation is not None:
        checks.choice("activation", activation, FUNCTIONS)
    check_static_scale(checks, static_scale)
    return empty_rows(x, shape, "fp8-block128")


def scaled_group_gemm(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    sizes: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`group_gemm` on 8-bit codes. It has no gradients.

    Args:
        x, x_scales: [rows, inputs], sorted by expert, with scales as in `scaled_linear`.
        weight, weight_scales: [E, outputs, inputs], and a stack of each expert's scales: [E, outputs, 1], [E, 1, 1], or
            by blocks.
        sizes, bias: [E] and [E, outputs], as in `group_gemm`.
        out_dtype: Of the result, [rows, outputs].
    """
    checks = _check_input("scaled_group_gemm", x, x_scales, out_dtype)
    checks.tensor("x", x, CODES, ("rows", "inputs"))
    checks.tensor("weight", weight, (x.dtype,), ("experts", "outputs", x.shape[1]))
    experts, outputs, inputs = weight.shape
    checks.between("the number of experts", experts, 1, MAX_EXPERTS)
    shapes = [(experts, *shape) for shape in ((1, 1), *_weight_scale_shapes(x, outputs, inputs))]
    _check_scales(checks, "weight_scales", weight_scales, shapes, may_be_one=False)
    checks.tensor("sizes", sizes, INDICES, (experts,))
    checks.tensor("bias", bias, shape=(experts, outputs))
    check_pair_count(checks, x.shape[0])
    return empty(x, (x.shape[0], outputs), out_dtype)


def _check_input(op: str, x: Tensor, x_scales: Tensor, out_dtype: torch.dtype) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, CODES)
    checks.dtype("out_dtype", out_dtype)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise checks.refuse("x", f"of shape {list(x.shape)}", "of shape [..., inputs], with 1 input or more")
    *rows, inputs = x.shape
    if x.dtype == torch.int8:
        checks.between("the number of int8 inputs", inputs, 1, _MOST_INT8_INPUTS)
    _check_scales(checks, "x_scales", x_scales, [(*rows, 1), (*rows, blocks_in(inputs))][: 1 + (x.dtype == E4M3)])
    return checks


def _check_layer(
    checks: Checks, x: Tensor, prefix: str, weight: Tensor | None, scales: Tensor | None, bias: Tensor | None
) -> tuple[int, ...]:
    """The shape of its result."""
    assert weight is not None and scales is not None
    checks.tensor(f"{prefix}weight", weight, (x.dtype,), ("outputs", x.shape[-1]))
    _check_scales(checks, f"{prefix or 'weight_'}scales", scales, _weight_scale_shapes(x, *weight.shape))
    checks.tensor(f"{prefix}bias", bias, shape=weight.shape[:1])
    return *x.shape[:-1], weight.shape[0]


def _check_up(
    checks: Checks, gate: Tensor, gate_scales: Tensor, weight: Tensor | None, scales: Tensor | None, bias: Tensor | None
) -> None:
    checks.tensor("up_weight", weight, (gate.dtype,), gate.shape)
    checks.tensor("up_scales", scales, (torch.float32,), gate_scales.shape)
    checks.tensor("up_bias", bias, shape=gate.shape[:1])


def _is_given(checks: Checks, prefix: str, weight: Tensor | None, scales: Tensor | None, bias: Tensor | None) -> bool:
    if weight is None and (scales is not None or bias is not None):
        raise checks.refuse(f"{prefix}weight", None, "given along with its scales or its bias")
    if weight is not None and scales is None:
        raise checks.refuse(f"{prefix}scales", None, f"given along with {prefix}weight")
    return weight is not None


def _weight_scale_shapes(x: Tensor, outputs: int, inputs: int) -> Sequence[tuple[int, ...]]:
    return [(outputs, 1), (blocks_in(outputs), blocks_in(inputs))][: 1 + (x.dtype == E4M3)]


def _check_scales(
    checks: Checks, name: str, scales: Tensor, shapes: Sequence[tuple[int, ...]], may_be_one: bool = True
) -> None:
    checks.tensor(name, scales, (torch.float32,))
    if tuple(scales.shape) not in shapes and not (
        may_be_one and scales.dim() <= len(shapes[0]) and scales.numel() == 1
    ):
        needed = " or ".join(str(list(shape)) for shape in shapes)
        raise checks.refuse(
            name, f"of shape {list(scales.shape)}", f"of shape {needed}{', or one number' * may_be_one}"
        )
