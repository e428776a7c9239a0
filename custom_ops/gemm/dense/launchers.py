"""Which kernel a matrix product goes to."""

from torch import Tensor

from opweld.custom_ops.gemm.dense import config, tiled
from opweld.custom_ops.gemm.dense.operands import pair_up
from opweld.custom_ops.gemm.linear.launchers import multiply_few_rows


def matmul(out: Tensor, input: Tensor, other: Tensor, bias: Tensor | None, activation: str | None) -> None:
    if out.numel() == 0:
        return
    input, weight = input if input.dim() > 1 else input[None], other.mT if other.dim() > 1 else other[None]
    if input.shape[-1] == 0:
        tiled.sum_splits(out, None, weight.shape[-2], bias, activation)
        return
    left, right, batch = pair_up(input, weight)
    (rows, depth), columns = left.shape[2:], right.shape[2]
    if batch == (1, 1) and left.base.numel() == rows * depth:  # Rows that broadcasting makes are no view of the input.
        input, weight = left.base, right.base[(0,) * (right.base.dim() - 2)]
        if columns == 1 and bias is None:  # A column of results lies in memory as a row would.
            input, weight, rows, columns = weight, input.reshape(rows, depth), 1, rows
        if config.streams_its_weight(out.dtype, rows, columns, depth):
            multiply_few_rows(out, input, weight, bias, activation)
            return
    tiled.multiply(out, left, right, bias, activation, batch)
