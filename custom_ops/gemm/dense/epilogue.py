"""What follows a product within its launch: a bias, then an activation or the gating, then a gated residual."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.runtime.launch import strided_rows

Layer = tuple[Tensor, Tensor | None]
"""A weight and its bias."""

Extension = tuple[Tensor, Tensor]
"""Two more operands, which go on along K. A layer has its own rows of both. A gate and its up layer share the first."""


class Epilogue(NamedTuple):
    """`residual + gate * activation(acc)`. With an `up` layer, the gating in `function` is the activation."""

    function: dict[str, Any] = NO_GATING
    up: Layer | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None

    @staticmethod
    def of(activation: str | None, residual: Tensor | None = None, gate: Tensor | None = None) -> "Epilogue":
        return Epilogue(NO_GATING | {"ACTIVATION": activation}, None, residual, gate)

    def residual_arguments(self, out: Tensor) -> dict[str, Any]:
        """The residual and the gate as matrices. A row of the gate serves `rows_per_gate` rows, or all of them."""
        *leading, N = out.shape or (1,)
        gate, rows_per_gate = self.gate, None
        if gate is not None:
            sizes = [*[1] * (out.dim() - gate.dim()), *gate.shape[:-1]]
            varying = max((dim + 1 for dim, size in enumerate(sizes) if size > 1), default=0)
            gate = gate.expand(*leading[:varying], *sizes[varying:], N)
            rows_per_gate = math.prod(leading[varying:]) if varying else None
        residual = strided_rows(self.residual, N)
        return {"residual": residual, "gate": strided_rows(gate, N), "rows_per_gate": rows_per_gate}


@triton.jit
def load_residual(residual: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tensor:
    """Apart from `add_residual`, so that a kernel can ask for it early."""
    addend = 0.0
    if residual is not None:
        addend = tl.load(address_2d(residual, offs_m, offs_n), (offs_m < M) & (offs_n < N))
    return addend


@triton.jit
def apply_gate(
    result: tl.tensor,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    if gate is not None:
        if rows_per_gate is None:
            result *= tl.load(address_2d(gate, 0, offs_n), offs_n < N).to(tl.float32)
        else:
            pointers = address_2d(gate, offs_m // rows_per_gate, offs_n)
            result *= tl.load(pointers, (offs_m < M) & (offs_n < N)).to(tl.float32)
    return result


@triton.jit
def add_residual(
    result: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> tl.tensor:
    result = apply_gate(result, gate, rows_per_gate, offs_m, offs_n, M, N)
    if residual is not None:
        result += load_residual(residual, offs_m, offs_n, M, N).to(tl.float32)
    return result
