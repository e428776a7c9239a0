"""The matrix product."""

from torch import Tensor

from opweld.fake_impls.checks import Checks, empty
from opweld.fake_impls.conventions import broadcast_shape
from opweld.fake_impls.elementwise import FUNCTIONS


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
