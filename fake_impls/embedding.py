"""Looking rows up in a table."""

from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, empty
from opweld.fake_impls.conventions import NUMBERS

# Backward sorts the indices as int32.
MAX_ROWS = 2**30


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Tensor:
    """The rows of `weight` that `input` names. An index out of range gives zeros."""
    check_lookup(input, weight, padding_idx)
    return empty(weight, (*input.shape, weight.shape[1]))


def embedding_backward(
    grad: Tensor, input: Tensor, num_embeddings: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    """Gradient of embedding for its weight."""
    checks = Checks("embedding_backward", grad.device)
    checks.tensor("grad", grad, shape=(*input.shape, "width"))
    _check_indices(checks, input, num_embeddings, padding_idx)
    return empty(grad, (num_embeddings, grad.shape[-1]))


def check_lookup(input: Tensor, weight: Tensor, padding_idx: int | None) -> Checks:
    checks = Checks("embedding", input.device)
    checks.tensor("weight", weight, NUMBERS, ("rows", "width"))
    _check_indices(checks, input, weight.shape[0], padding_idx)
    return checks


def _check_indices(checks: Checks, input: Tensor, num_embeddings: int, padding_idx: int | None) -> None:
    checks.tensor("input", input, INDICES)
    checks.between("the number of rows", num_embeddings, 0, MAX_ROWS)
    if padding_idx is not None:
        checks.between("padding_idx", padding_idx, -num_embeddings, num_embeddings - 1)
