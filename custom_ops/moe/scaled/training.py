"""`fused_moe` with every product in FP8, over weights of 16 or 32 bits, which each call rounds."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.gemm.fp8.launchers import rounded_weight
from opweld.custom_ops.gemm.scaled.gemm import halves_of, multiply, multiply_halves
from opweld.custom_ops.gemm.scaled.operands import Groups, Layer, Output, Scaled
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.layers.quantize.launchers import Pairs, quantize_blocks, quantize_rows
from opweld.custom_ops.moe.experts import fused
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Gate
from opweld.fake_impls.checks import empty
from opweld.fake_impls.experts import is_transposed
from opweld.fake_impls.quantize import SCALE_BLOCK, blocks_and_scales, empty_rows


class _RowsInFP8(SortedRows):
    def multiplies_by_warpgroups(self, weight: Tensor, gate: Gate | None = None) -> bool:
        return False

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        top_k: int | None = None,
        gate: Gate | None = None,
        projection: Tensor | None = None,
        scatter: bool = False,
    ) -> None:
        if not out.numel():
            return
        rows, layer = Scaled(*empty_rows(x, (self.M, x.shape[1]), "fp8-block128")), rounded_weight(weight, bias)
        assert self.sorted_token_ids is not None
        quantize_rows(rows, x, "fp8-block128", None, Pairs(self.sorted_token_ids, top_k))
        groups = Groups(self.schedule, self.sorted_token_ids if scatter else None)
        if gate is None:
            multiply([Output(out)], rows, [layer], groups=groups)
        elif projection is None:
            multiply_halves(Output(out), rows, layer, gate[:4], groups, gate.interleaved)
        else:
            multiply([Output(projection)], rows, [layer], groups=groups)
            glu.gated_activation(out, *halves_of(projection, gate.interleaved), *gate[:4])

    def weight_gradient(self, out: Tensor, grad: Tensor, x: Tensor) -> None:
        """The transposes pad each expert's rows to whole blocks, so that a step of K lies within one expert."""
        if not self.M:
            out.zero_()
            return
        if is_transposed(out):  # Swapping the operands would scale the gradient by blocks, and flush its small columns.
            self.weight_gradient(upright := empty(out, out.shape), grad, x)
            out.copy_(upright)
            return
        k_bounds = F.pad(((self.sizes + SCALE_BLOCK - 1) // SCALE_BLOCK).cumsum(0, dtype=torch.int32), (1, 0))
        layer = Layer.of(*self._transposed(x, SCALE_BLOCK), None)
        multiply([Output(out)], self._transposed(grad, 1), [layer], k_bounds=k_bounds)

    def _transposed(self, rows: Tensor, block_rows: int) -> Scaled:
        table, max_tiles, _ = self.schedule(SCALE_BLOCK)
        transposed = blocks_and_scales(rows, (rows.shape[1], max_tiles * SCALE_BLOCK), block_rows)
        quantize_blocks((*transposed, *transposed), rows, 0, block_rows, table)
        return Scaled(*transposed)


def fp8_moe_forward(outputs: tuple[Tensor, Tensor], *arguments: Any) -> None:
    fused.fused_moe_forward(outputs, *arguments, None, products=_RowsInFP8)


fp8_moe_backward = functools.partial(fused.fused_moe_backward, products=_RowsInFP8)
