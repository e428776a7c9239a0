"""The gates of a gated delta net: g, the logarithm of a state's decay, and beta, the strength of a write."""

from torch import Tensor

from opweld.fake_impls.checks import Checks, accumulator_dtype, empty
from opweld.fake_impls.dense import check_input


def gdn_gating_proj(
    x: Tensor, a_weight: Tensor, b_weight: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule's g and beta, with their projections, for any number of tokens.

    `g = -exp(A_log) * softplus(linear(x, a_weight) + dt_bias)` and `beta = sigmoid(linear(x, b_weight))`. The
    projections are not rounded to x's dtype, as transformers' are. It has no gradients.

    Args:
        x: [..., inputs].
        a_weight, b_weight: [heads, inputs] in x's dtype, read in place.
        A_log, dt_bias: [heads], in any float dtype.

    Returns:
        `(g, beta)`, both float32 [..., heads].
    """
    return _gates(check_input("gdn_gating_proj", x, None, None), x, a_weight, b_weight, A_log, dt_bias)


def gdn_norm_gating_proj(
    x: Tensor,
    a_weight: Tensor,
    b_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight_offset: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """An RMS norm of x, and `gdn_gating_proj` of that. Up to 16 tokens, all of it is one launch.

    The norm has `eps` and the gain `weight_offset + norm_weight`. Note that `weight_offset` is 1 by default. It has no
    gradients.

    Returns:
        `(normed, g, beta)`: the norm, shaped as x, and the two gates in float32 [..., heads].
    """
    checks = check_input("gdn_norm_gating_proj", x, norm_weight, eps)
    g, beta = _gates(checks, x, a_weight, b_weight, A_log, dt_bias)
    return empty(x), g, beta


def _gates(
    checks: Checks, x: Tensor, a_weight: Tensor, b_weight: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    checks.tensor("a_weight", a_weight, (x.dtype,), ("heads", x.shape[-1]))
    checks.tensor("b_weight", b_weight, (x.dtype,), a_weight.shape)
    checks.tensor("A_log", A_log, shape=a_weight.shape[:1])
    checks.tensor("dt_bias", dt_bias, shape=a_weight.shape[:1])
    g = empty(x, (*x.shape[:-1], a_weight.shape[0]), accumulator_dtype(x))
    return g, empty(g)
