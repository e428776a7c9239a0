"""Launches of the tiled product: the staging of its operands, the product itself, and the sum of its splits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import TMA_ALIGNMENT
from opweld.custom_ops.gemm.dense import config, kernels
from opweld.custom_ops.gemm.dense.operands import Operand, side_by_side
from opweld.custom_ops.gemm.dense.staging import staged
from opweld.custom_ops.runtime.devices import DeviceInfo, device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty

Layer = tuple[Tensor, Tensor | None]


class _Epilogue(NamedTuple):
    function: dict[str, Any] = NO_GATING
    bias: Tensor | None = None
    up_bias: Tensor | None = None
    gate_part: int | None = None
    """Which of the right operand's two matrices is the gate's weight, if the product is gated."""


def multiply(
    out: Tensor, left: Operand, right: Operand, bias: Tensor | None, activation: str | None, batch: tuple[int, int]
) -> None:
    """Fill `out`, which is contiguous, with the products of the left operand's lines and the right one's."""
    _multiply(out, left, right, batch, _Epilogue(NO_GATING | {"ACTIVATION": activation}, bias))


def multiply_gated(out: Tensor, rows: Tensor, gate: Layer, up: Layer, gating: dict[str, Any]) -> None:
    weights, gate_part = side_by_side(gate[0], up[0])
    left = Operand.of(rows, rows.shape, rows.stride())
    _multiply(out, left, weights, (1, 1), _Epilogue(gating, gate[1], up[1], gate_part))


def _multiply(out: Tensor, left: Operand, right: Operand, batch: tuple[int, int], epilogue: _Epilogue) -> None:
    gpu, parts = device_info(out.device), 1 if epilogue.gate_part is None else 2
    (rows, depth), columns = left.shape[2:], right.shape[2]
    # As in cuBLAS, a product with a vector keeps all of float32's bits.
    precision = "ieee" if out.dtype == torch.float32 and 1 in (rows, columns, depth) else dot_precision(out.dtype)
    problem = config.Problem(math.prod(batch), rows, columns, depth, parts, out.element_size())
    is_tf32 = precision == "rounded_tf32"
    if is_tf32 or out.dtype != torch.float32:
        left, right, tma = _for_tensor_cores(gpu, problem, left, right, is_tf32)
    else:
        right, tma = _for_plain_products(problem, right), False

    plan = config.plan_of(gpu, problem, tma)
    tiles, shape = plan.tiles, (plan.splits, problem.batch, rows, columns)
    sums, in_kernel = (out, epilogue) if plan.splits == 1 else (empty(out, shape, torch.float32), _Epilogue())
    target = Operand.of(sums, shape, [math.prod(shape[dim + 1 :]) for dim in range(4)])
    stores_by_tma = tma and columns * sums.element_size() % TMA_ALIGNMENT == 0
    halvings = config.halvings_of(gpu, problem, tiles, sums.element_size(), stores_by_tma) if tma else 0
    launch(
        kernels.multiply_tiles,
        min(plan.works, gpu.num_sms) if tma else plan.works,
        out.device,
        out=target.argument(1, tiles.rows, tiles.columns >> halvings, stores_by_tma),
        left=left.argument(1, tiles.rows, tiles.depth, tma),
        right=right.argument(parts, tiles.columns, tiles.depth, tma),
        bias=contiguous(in_kernel.bias),
        up_bias=contiguous(in_kernel.up_bias),
        batch_count=problem.batch,
        inner_count=batch[1],
        row_count=rows,
        column_count=columns,
        depth=depth,
        splits=plan.splits,
        steps=plan.steps,
        **in_kernel.function,
        GATE_PART=in_kernel.gate_part,
        LEFT_TRANSPOSED=left.transposed,
        RIGHT_TRANSPOSED=right.transposed,
        PRECISION="tf32" if is_tf32 and tma else precision,  # What TMA reads was rounded as it was copied.
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
        BAND=tiles.band,
        HALVINGS=halvings,
        PERSISTENT=tma,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **pdl_options(gpu),
    )
    if plan.splits > 1:
        sum_splits(out, sums, columns, epilogue.bias, epilogue.function["ACTIVATION"])


def _for_tensor_cores(
    gpu: DeviceInfo, problem: config.Problem, left: Operand, right: Operand, is_tf32: bool
) -> tuple[Operand, Operand, bool]:
    """The operands, and whether TMA reads them. It does on Hopper, unless it needs a copy that would not pay."""
    # TF32 products take no transposed tile and do not round. Two transposed parts are not one tile in shared memory.
    copies_left = is_tf32 or not left.suits_tma
    copies_right = is_tf32 or not right.suits_tma or (right.transposed and problem.parts > 1)
    lines = max(copies_left * math.prod(left.shape[:3]), copies_right * math.prod(right.shape[:3]))
    if not gpu.is_hopper or not config.staging_pays(problem, lines):
        return left, right, False
    return staged(left, is_tf32) if copies_left else left, staged(right, is_tf32) if copies_right else right, True


def _for_plain_products(problem: config.Problem, right: Operand) -> Operand:
    """A warp's threads take neighbouring columns, which share banks of shared memory unless they are contiguous."""
    if right.transposed or not config.staging_pays(problem, math.prod(right.shape[:3])):
        return right
    return staged(right.swapped(), rounds=False).swapped()


def sum_splits(out: Tensor, sums: Tensor | None, columns: int, bias: Tensor | None, activation: str | None) -> None:
    launch(
        kernels.sum_splits,
        ceil_div(out.numel(), config.SUMMED_VALUES),
        out.device,
        out=out,
        split_sums=sums,
        bias=contiguous(bias),
        splits=0 if sums is None else sums.shape[0],
        count=out.numel(),
        column_count=columns,
        ACTIVATION=activation,
        VALUES=config.SUMMED_VALUES,
        **pdl_options(device_info(out.device)),
    )
