"""Gated activations."""

from torch import Tensor

from opweld.fake_impls.checks import Checks, empty

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def gated_activation(
    gate: Tensor,
    up: Tensor,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """SwiGLU, GeGLU and their clamped forms: `act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    gpt-oss has `alpha=1.702, limit=7.0, up_offset=1.0`.

    Args:
        gate, up: Of one shape and dtype, which are the result's.
        activation: "silu", "gelu" or "gelu_tanh".
        alpha: "silu" is `x * sigmoid(alpha * x)`. With the others it must be 1.
        limit: None for no clamping. At exactly the limit, the gradient is that of the installed torch's `clamp`, which
            differs between releases.
    """
    _check("gated_activation", gate, up, activation, alpha, limit)
    return empty(gate)


def gated_activation_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, alpha: float, limit: float | None, up_offset: float
) -> tuple[Tensor, Tensor]:
    """Gradients of gated_activation for gate and up."""
    _check("gated_activation_backward", gate, up, activation, alpha, limit).tensor("grad", grad, shape=gate.shape)
    return empty(gate), empty(up)


def check_activation(checks: Checks, activation: str, alpha: float, limit: float | None) -> None:
    checks.choice("activation", activation, ACTIVATIONS)
    checks.not_negative("limit", limit)
    if activation != "silu" and alpha != 1:
        raise checks.refuse("alpha", alpha, f"1 with {activation!r}, since it scales the sigmoid of 'silu' alone")


def _check(op: str, gate: Tensor, up: Tensor, activation: str, alpha: float, limit: float | None) -> Checks:
    checks = Checks(op, gate.device)
    checks.tensor("gate", gate)
    checks.tensor("up", up, (gate.dtype,), gate.shape)
    check_activation(checks, activation, alpha, limit)
    return checks
