"""Copying an operand into the form that TMA and Hopper's tensor cores take: aligned lines, contiguous in depth."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tensor_cores import rounded_to_tf32
from opweld.custom_ops.common.tiles import load_tile, store_tile
from opweld.custom_ops.gemm.dense.config import STAGED_SIDE
from opweld.custom_ops.gemm.dense.operands import Operand
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty


@triton.jit(do_not_specialize=["inner_count"])
def _copy_lines(
    target: tl.tuple,
    source: tl.tuple,
    inner_count: tl.tensor,
    line_count: tl.tensor,
    depth: tl.tensor,
    ROUNDS: tl.constexpr,
    SIDE: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program copies one square. The target's lines are padded with zeros to whole squares."""
    across, down = tl.cdiv(depth, SIDE), tl.cdiv(line_count, SIDE)
    batch, square = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    outer, inner, line, at = batch // inner_count, batch % inner_count, square // across * SIDE, square % across * SIDE
    gdc_wait_and_launch(USE_GDC)
    tile = load_tile(source, outer, inner, line, at, line_count, depth, SIDE, SIDE)
    if ROUNDS:
        tile = rounded_to_tf32(tile)
    store_tile(target, outer, inner, line, line_count, across * SIDE, tile, at)


def staged(operand: Operand, rounds: bool) -> Operand:
    outer, inner, lines, depth = operand.shape
    across, down = ceil_div(depth, STAGED_SIDE), ceil_div(lines, STAGED_SIDE)
    copy = empty(operand.base, (outer, inner, lines, across * STAGED_SIDE))
    target = Operand.of(copy, copy.shape, copy.stride())
    launch(
        _copy_lines,
        outer * inner * down * across,
        copy.device,
        target=target.pointers(),
        source=operand.pointers(),
        inner_count=inner,
        line_count=lines,
        depth=depth,
        ROUNDS=rounds,
        SIDE=STAGED_SIDE,
        **pdl_options(device_info(copy.device)),
    )
    return target
