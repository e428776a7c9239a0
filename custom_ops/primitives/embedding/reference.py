"""The embedding in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Tensor:
    row_count = weight.shape[0]
    indices = in_range_or_past(input, row_count)
    padding_row = None if padding_idx is None else padding_idx % row_count
    # The row of zeros costs a copy of the table, which a CPU can see to be needless without waiting for a device.
    needs_zeros = not input.is_cpu or bool((indices == row_count).any())
    table = torch.cat((weight, weight.new_zeros(1, weight.shape[1]))) if needs_zeros else weight
    return F.embedding(indices, table, padding_row, scale_grad_by_freq=scale_grad_by_freq)


def embedding_backward(
    grad: Tensor, input: Tensor, num_embeddings: int, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    padding_row = -1 if padding_idx is None else padding_idx % num_embeddings
    wide, indices = grad.to(accumulator_dtype(grad)), in_range_or_past(input, num_embeddings)
    table = torch.ops.aten.embedding_dense_backward(wide, indices, num_embeddings + 1, padding_row, scale_grad_by_freq)
    return table[:-1].to(grad.dtype)


def in_range_or_past(input: Tensor, row_count: int) -> Tensor:
    """Indices out of range name the row after the last."""
    return torch.where((input >= 0) & (input < row_count), input, row_count).long()
