"""The launches of the grouped GEMM by warpgroups. Their rows are sorted by expert, since TMA cannot gather."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING
from opweld.custom_ops.common.hopper.descriptors import descriptor, with_layout
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.ragged import RAGGED_TMA, create_ragged_descriptor
from opweld.custom_ops.common.tiles import tma_can_read
from opweld.custom_ops.moe.experts.hopper import config, kernel
from opweld.custom_ops.moe.experts.hopper.config import BLOCK_K, BLOCK_M, BLOCK_N
from opweld.custom_ops.moe.experts.layer import Gate
from opweld.custom_ops.moe.experts.schedule import Schedule
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch
from opweld.fake_impls.checks import empty
from opweld.fake_impls.experts import is_transposed

_OPTIONAL = ("bias", "scatter", "projection", "row_weights", "hidden", "dots")


def fits(weight: Tensor, gate: Gate | None = None) -> bool:
    """Triton stores in vectors only where it knows a row's length for a multiple of 16."""
    has_halves = gate is not None and not gate.interleaved
    is_whole = weight.shape[1] % (32 if gate else 16) == 0 and weight.shape[2] % 8 == 0
    return is_whole and (not has_halves and tma_can_read(weight.mT) if is_transposed(weight) else tma_can_read(weight))


def fits_outer(a: Tensor, b: Tensor) -> bool:
    return RAGGED_TMA.is_on and b.shape[1] % 16 == 0 and len(a) > 1 and tma_can_read(a, b)


def multiply(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    schedule: Schedule,
    gate: Gate | None,
    projection: Tensor | None,
    scatter: Tensor | None,
) -> None:
    form: config.Form = "plain" if gate is None else "interleaved" if gate.interleaved else "halves"
    gating = gate.arguments() if gate else NO_GATING
    _by_rows(form, out, x, weight, schedule, bias=contiguous(bias), projection=projection, scatter=scatter, **gating)


def multiply_through_gate(
    grad_projection: Tensor,
    hidden: Tensor | None,
    grad: Tensor,
    weight: Tensor,
    schedule: Schedule,
    gate: Gate,
    projection: Tensor,
    row_weights: Tensor,
) -> Tensor:
    """Returns the parts of each row's dot product of `grad @ weight.T` with its activation."""
    dots = empty(grad, (len(grad), 2 * ceil_div(weight.shape[1], BLOCK_N)), torch.float32)
    more = {"projection": projection, "row_weights": row_weights, "hidden": hidden, "dots": dots}
    _by_rows("derivative", grad_projection, grad, weight, schedule, **more, **gate.arguments())
    return dots


def outer_products(out: Tensor, a: Tensor, b: Tensor, bounds: Tensor) -> None:
    """`out[e] = a[rows of e].T @ b[rows of e]`, for a contiguous `out`."""
    experts, M, N = out.shape
    tiling = config.Tiling("outer", experts, N, M, True)
    left = with_layout(create_ragged_descriptor(a, [BLOCK_K, BLOCK_M]))
    right = with_layout(create_ragged_descriptor(b, [BLOCK_K, BLOCK_N]))
    _launch(tiling, experts * ceil_div(M, BLOCK_M), out=out, left=left, right=right, table=bounds, **NO_GATING)


def _by_rows(form: config.Form, out: Tensor, x: Tensor, weight: Tensor, schedule: Schedule, **more: Any) -> None:
    experts, N, K = weight.shape
    tiling = config.Tiling(form, experts, N, K, is_transposed(weight))
    if tiling.transposed:
        right = descriptor(weight.mT, BLOCK_K, BLOCK_N)
    elif form == "halves":
        right = descriptor(weight.unflatten(1, (2, N // 2)), 2, BLOCK_N // 2, BLOCK_K)
    else:
        right = descriptor(weight, BLOCK_N, BLOCK_K)
    left = descriptor(x, BLOCK_M, BLOCK_K)
    _launch(tiling, schedule.max_tiles, out=out, left=left, right=right, table=schedule.table, **more)


def _launch(tiling: config.Tiling, num_pid_m: int, **arguments: Any) -> None:
    gpu = device_info(device := arguments["out"].device)
    programs = min(num_pid_m * ceil_div(tiling.n, BLOCK_N), gpu.num_sms)
    arguments = dict.fromkeys(_OPTIONAL) | arguments
    launch(kernel.grouped_by_warpgroups, programs, device, T=tiling, num_warps=4, **arguments, **pdl_options(gpu))
