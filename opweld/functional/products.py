"""The matrix product, the fused layers of a decode step, and products whose weights may be quantised."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.moe.experts.ops import run_layer
from opweld.fake_impls import dense, experts, quantize, scaled
from opweld.fake_impls.checks import Checks
from opweld.functional.wrapping import autocast, wrap_op
from opweld.quantized_weight import QuantizedWeight

_ops = torch.ops.opweld

Weight = Tensor | QuantizedWeight

fused_linear = wrap_op(dense.fused_linear)
fused_qkv = wrap_op(dense.fused_qkv)
fused_gate_up = wrap_op(dense.fused_gate_up)
fused_moe_step = wrap_op(experts.fused_moe_step)
quantize_rows = wrap_op(quantize.quantize_rows)
quantize_blocks = wrap_op(quantize.quantize_blocks)
norm_quantize = wrap_op(quantize.norm_quantize)
scaled_linear = wrap_op(scaled.scaled_linear)
scaled_qkv = wrap_op(scaled.scaled_qkv)
scaled_gate_up = wrap_op(scaled.scaled_gate_up)
scaled_linear_quantize = wrap_op(scaled.scaled_linear_quantize)
scaled_group_gemm = wrap_op(scaled.scaled_group_gemm)


def matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ other + bias)`, with the vectors, matrices and broadcast batches of `torch.matmul`.

    Sums are in float32, and the result is contiguous. The function casts under autocast, as torch's does, whereas
    `torch.ops.opweld.matmul` takes its arguments as they are. It has gradients of any order.

    float32 follows torch's TF32 setting at each call, compiled or not, but a CUDA graph of your own keeps the one that
    it was captured with. Operands are rounded to TF32, not truncated. A product with a vector, or with K = 1, keeps all
    its bits.

    Args:
        input, other: Of one dtype, at any strides. One that the fastest kernel cannot read may be copied to scratch
            memory.
        bias: One value for each column of `other`, which then cannot be a vector.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "sigmoid", applied to the unrounded sum. Backward then
            computes the product again.
    """
    return _ops.matmul(autocast(input), autocast(other), None if bias is None else autocast(bias), activation)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` with a quantised weight, for any number of rows. A dense weight runs torch's `linear`.

    Args:
        x: [..., inputs]. It is cast under autocast.
        weight: [outputs, inputs]. A `QuantizedWeight` is frozen, and gradients flow to x and the bias.
        bias: [outputs].
    """
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    _check_inputs("linear", x, weight)
    return _ops.quantized_linear(autocast(x), weight.data, weight.layout, weight.outputs, bias)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` with its products in FP8, forward and backward, over a weight of any float dtype.

    x and the gradient have a scale for every 128 values of a row, and the weight for every block of 128 x 128. Backward
    keeps one byte for each value of x. x is cast under autocast.
    """
    keeps_input = torch.is_grad_enabled() and weight.requires_grad
    return _ops.fp8_linear_forward(autocast(x), weight, bias, keep_input=keeps_input)[0]


def linear_swiglu(x: Tensor, weight: Weight) -> Tensor:
    """A linear layer and SwiGLU in one kernel, for any number of rows: `silu(gate) * up`, of shape [..., I].

    Backward computes the projections again instead of keeping them.

    Args:
        x: [..., inputs]. It is cast under autocast.
        weight: [2I, inputs], with the gate's rows first. A `QuantizedWeight` has no gradient.
    """
    if isinstance(weight, Tensor):
        return _ops.linear_swiglu(autocast(x), autocast(weight))
    _check_inputs("linear_swiglu", x, weight)
    if weight.outputs % 2:
        raise Checks("linear_swiglu", x.device).refuse("weight", f"of shape {list(weight.shape)}", "of even height")
    return _ops.quantized_gate_up(autocast(x), weight.data, None, weight.layout, weight.outputs // 2)


def group_gemm(x: Tensor, weight: Weight, sizes: Tensor, bias: Tensor | None = None) -> Tensor:
    """A grouped GEMM: each expert's run of rows of x, times its `weight[e].T`, plus its bias.

    Args:
        x: [rows, K], sorted by expert, as by `moe_sort`.
        weight: [E, N, K], for up to 4,096 experts. If it is a `QuantizedWeight`, it and the bias have no gradient.
        sizes: [E]: the length of each run, on the device.
        bias: [E, N].

    Returns:
        [rows, N]. Rows past the last run are zero.
    """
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
    """A mixture of experts: run each token through its k gated MLPs, and sum the results with the routing weights.

    It takes up to 4,096 experts and 2^30 token-expert pairs, and casts under autocast.

    Args:
        x: [T, H], as is the result.
        w13, w2: [E, 2I, H], with the gate's rows first, and [E, H, I]. Pass weights that are stored as [E, K, N] as
            `weight.mT`, which is not copied. Both may be `QuantizedWeight`s, and then they and the biases have no
            gradient.
        topk_weights, topk_ids: [T, k], as from `moe_route`. An id outside [0, E) adds nothing to the result.
        b13, b2: [E, 2I] and [E, H].
        activation, alpha, limit, up_offset: As in `gated_activation`.
        interleaved: The gate and up rows of `w13` alternate.
    """
    return run_experts(x, w13, w2, topk_weights, topk_ids, b13, b2, (activation, alpha, limit, up_offset, interleaved))


def run_experts(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    gating: tuple[Any, ...],
    max_pairs: int | None = None,
) -> Tensor:
    """`fused_moe`, which expert parallelism also tells the `max_pairs` of `fused_moe_forward`."""
    x, b13, b2 = autocast(x), *(None if bias is None else autocast(bias) for bias in (b13, b2))
    rest = (topk_weights, topk_ids, b13, b2, *gating)
    bound = {} if max_pairs is None else {"max_pairs": max_pairs}
    if isinstance(w13, Tensor) and isinstance(w2, Tensor):
        return (run_layer if bound else _ops.fused_moe)(x, autocast(w13), autocast(w2), *rest, **bound)
    if isinstance(w13, Tensor) or isinstance(w2, Tensor):
        raise TypeError("opweld.fused_moe: one of w13 and w2 is quantised, but both must be, or neither")
    _check_inputs("fused_moe", x, w13)
    if (w13.outputs, w2.outputs) != (2 * w2.inputs, w13.inputs):
        shapes = f"of shape {list(w13.shape)} and w2 {list(w2.shape)}"
        raise Checks("fused_moe", x.device).refuse("w13", shapes, "[E, 2I, H] and [E, H, I]")
    return _ops.quantized_moe(x, w13.data, w2.data, w13.layout, w2.layout, w2.inputs, *rest, **bound)


def _check_inputs(name: str, x: Tensor, weight: QuantizedWeight) -> None:
    """The ops cannot tell widths apart that pack into the same number of tiles."""
    if x.dim() == 0 or x.shape[-1] != weight.inputs:
        raise Checks(name, x.device).refuse("x", f"of shape {list(x.shape)}", f"of shape [..., {weight.inputs}]")
