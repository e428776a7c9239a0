"""Gated activations over two strided matrices, so that the halves of one projection are read in place."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit(do_not_specialize=["row_count"])
def gated_activation(
    out: tl.tensor,
    grad_up: tl.tensor,
    grad: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    row_count: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The activation or, given `grad`, its gradients: the gate's in `out`, the other in `grad_up`."""
    chunks = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // chunks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % chunks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < width)
    gates = load_float(address_2d(gate, rows, columns), inside)
    ups = load_float(address_2d(up, rows, columns), inside)
    if grad is None:
        result = gated(gates, ups, alpha, limit, up_offset, ACTIVATION)
    else:
        grads = load_float(address_2d(grad, rows, columns), inside)
        result, up_result = gated_gradients(grads, gates, ups, alpha, limit, up_offset, ACTIVATION)
        tl.store(grad_up + rows * width + columns, up_result, inside)
    tl.store(out + rows * width + columns, result, inside)
