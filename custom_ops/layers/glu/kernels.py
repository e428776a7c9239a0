"""Gated activations over two strided matrices, so that the halves of one projection are read in place."""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated, gated_gradients
from opweld.custom_ops.common.tiles import address_2d, load_float


@triton.jit(do_not_specialize=["M"])
def gated_activation(
    out: tl.tensor,
    grad_up: tl.tensor,
    grad: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The activation or, given `grad`, its gradients: the gate's in `out`, the other in `grad_up`."""
    num_pid_n = tl.cdiv(N, BLOCK_N)
    offs_m = (tl.program_id(0) // num_pid_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = (tl.program_id(0) % num_pid_n).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < M) & (offs_n < N)
    gates = load_float(address_2d(gate, offs_m, offs_n), mask)
    ups = load_float(address_2d(up, offs_m, offs_n), mask)
    if grad is None:
        result = gated(gates, ups, alpha, limit, up_offset, ACTIVATION)
    else:
        grads = load_float(address_2d(grad, offs_m, offs_n), mask)
        result, up_result = gated_gradients(grads, gates, ups, alpha, limit, up_offset, ACTIVATION)
        tl.store(grad_up + offs_m * N + offs_n, up_result, mask)
    tl.store(out + offs_m * N + offs_n, result, mask)
