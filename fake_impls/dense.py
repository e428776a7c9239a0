"""The matrix product, and linear layers with what surrounds them fused in."""

from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, broadcasts_over_rows, empty
from opweld.fake_impls.conventions import broadcast_shape
from opweld.fake_impls.elementwise import FUNCTIONS
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.norm import check_input_norm


def matmul(input: Tensor, other: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ other + bias)`, with the vectors and the broadcast batches of `torch.matmul`."""
    checks = Checks("matmul", input.device)
    checks.tensor("input", input)
    checks.tensor("other", other, (input.dtype,))
    for name, operand in (("input", input), ("other", other)):
        if operand.dim() == 0:
            raise checks.refuse(name, "a scalar", "a vector, a matrix or a batch of matrices")
    depth, came = input.shape[-1], f"of shape {list(other.shape)}"
    if other.shape[-min(other.dim(), 2)] != depth:
        raise checks.refuse("other", came, f"of shape [{depth}] or [..., {depth}, columns]")
    if (batch := broadcast_shape(input.shape[:-2], other.shape[:-2])) is None:
        raise checks.refuse("other", came, f"a batch that broadcasts with input's {list(input.shape[:-2])}")

    columns = other.shape[-1:] if other.dim() > 1 else ()
    if bias is not None and not columns:
        raise checks.refuse("bias", "given", "None when other is a vector, which has no columns")
    checks.tensor("bias", bias, (input.dtype,), columns)
    if activation is not None:
        checks.choice("activation", activation, FUNCTIONS)
    return empty(input, (*batch, *input.shape[-2:-1], *columns))


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    activation: str | None = None,
    gate: Tensor | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """`residual + gate * activation(linear(rms_norm(x)))`, for any number of rows. All but the layer is optional.

    It has no gradients.

    Args:
        x: [..., inputs].
        weight, bias: [outputs, inputs] in x's dtype, read in place, and [outputs].
        residual: [..., outputs], as is the result.
        norm_weight, eps, weight_offset: Given `eps`, x is RMS-normalised first, with the gain
            `weight_offset + norm_weight`. For more than one row, that can be a launch of its own.
        activation: "relu", "gelu", "gelu_tanh", "quick_gelu", "silu" or "sigmoid".
        gate: [..., outputs] in any float dtype, whose leading dimensions broadcast to the result's. A diffusion
            block's is [batch, 1, outputs], and a layer scale [outputs].
        constant_weights: A promise that, since the weight's last write, this stream has run a `fused_linear`,
            `fused_qkv` or `fused_gate_up` without the promise. With one row, the weight may then be loaded while
            earlier kernels still run. The backend sets this where it can prove it.
    """
    checks = check_input("fused_linear", x, norm_weight, eps)
    out = _projected(checks, x, "", weight, bias)
    checks.tensor("residual", residual, (x.dtype,), out.shape)
    if activation is not None:
        checks.choice("activation", activation, FUNCTIONS)
    if gate is not None:
        checks.tensor("gate", gate)
        if not broadcasts_over_rows(gate, out):
            raise checks.refuse("gate", f"of shape {list(gate.shape)}", f"rows that broadcast to {list(out.shape)}")
    return out


def fused_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Two or three linear layers on `rms_norm(x)`, for any number of rows. The norm is optional.

    They share a launch up to 32 rows, and on Hopper in 16 bits. It has no gradients.

    Args:
        x: [..., inputs].
        q_weight, k_weight, v_weight: [outputs, inputs] in x's dtype, each with its own outputs. They are read in place.
        q_bias, k_bias, v_bias: [outputs].
        norm_weight, eps, weight_offset: Given `eps`, x is RMS-normalised first, with the gain
            `weight_offset + norm_weight`. For more than one row, that can be a launch of its own.
        constant_weights: As in `fused_linear`.

    Returns:
        `(q, k, v)`, each [..., outputs]. Without `v_weight`, v is empty.
    """
    checks = check_input("fused_qkv", x, norm_weight, eps)
    if v_weight is None and v_bias is not None:
        raise checks.refuse("v_weight", None, "given along with v_bias")
    q, k = _projected(checks, x, "q_", q_weight, q_bias), _projected(checks, x, "k_", k_weight, k_bias)
    return q, k, absent(x) if v_weight is None else _projected(checks, x, "v_", v_weight, v_bias)


def fused_gate_up(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    constant_weights: bool = False,
) -> Tensor:
    """The gated activation of two linear layers on `rms_norm(x)`, for any number of rows. The norm is optional.

    By default it is `silu(x @ gate_weight.T) * (x @ up_weight.T)`. It has no gradients; `linear_swiglu` has.

    Args:
        x: [..., inputs]. The result is [..., outputs].
        gate_weight, up_weight: [outputs, inputs] in x's dtype. They are read in place, but above 32 rows only if their
            strides are equal.
        gate_bias, up_bias: [outputs].
        activation, alpha, limit, up_offset: As in `gated_activation`.
        norm_weight, eps, weight_offset: Given `eps`, x is RMS-normalised first, with the gain
            `weight_offset + norm_weight`. For more than one row, that can be a launch of its own.
        constant_weights: As in `fused_linear`.
    """
    checks = check_input("fused_gate_up", x, norm_weight, eps)
    out = _projected(checks, x, "gate_", gate_weight, gate_bias)
    checks.tensor("up_weight", up_weight, (x.dtype,), gate_weight.shape)
    checks.tensor("up_bias", up_bias, shape=gate_weight.shape[:1])
    check_activation(checks, activation, alpha, limit)
    return out


def linear_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    """`silu(gate) * up`, which are the two halves of `linear(x, weight)`, for any number of rows."""
    checks = check_input("linear_swiglu", x, None, None)
    checks.tensor("weight", weight, (x.dtype,), ("2 * outputs", x.shape[-1]))
    if weight.shape[0] % 2:
        raise checks.refuse("weight", f"of shape {list(weight.shape)}", "of even height")
    return empty(x, (*x.shape[:-1], weight.shape[0] // 2))


def check_input(op: str, x: Tensor, norm_weight: Tensor | None, eps: float | None) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise checks.refuse("x", f"of shape {list(x.shape)}", "of shape [..., inputs], with 1 input or more")
    check_input_norm(checks, x, norm_weight, eps)
    return checks


def _projected(checks: Checks, x: Tensor, prefix: str, weight: Tensor, bias: Tensor | None) -> Tensor:
    checks.tensor(f"{prefix}weight", weight, (x.dtype,), ("outputs", x.shape[-1]))
    checks.tensor(f"{prefix}bias", bias, shape=weight.shape[:1])
    return empty(x, (*x.shape[:-1], weight.shape[0]))
