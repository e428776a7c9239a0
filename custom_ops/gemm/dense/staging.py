"""Copying an operand into the form that TMA and Hopper's tensor cores take: aligned lines, contiguous along K."""

import triton
import triton.language as tl

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import load_tile, store_tile
from opweld.custom_ops.gemm.dense.config import STAGING_BLOCK
from opweld.custom_ops.gemm.dense.operands import Operand
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty


@triton.jit(do_not_specialize=["inner_size"])
def _copy_lines(
    target: tl.tuple,
    source: tl.tuple,
    inner_size: tl.tensor,
    num_lines: tl.tensor,
    K: tl.tensor,
    BLOCK: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program copies one square. The target's lines are padded with zeros to whole squares."""
    across, down = tl.cdiv(K, BLOCK), tl.cdiv(num_lines, BLOCK)
    batch, square = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    outer, inner = batch // inner_size, batch % inner_size
    line, start_k = square // across * BLOCK, square % across * BLOCK
    gdc_wait_and_launch(USE_GDC)
    tile = load_tile(source, outer, inner, line, start_k, num_lines, K, BLOCK, BLOCK)
    store_tile(target, outer, inner, line, num_lines, across * BLOCK, tile, start_k)


def staged(operand: Operand) -> Operand:
    outer, inner, lines, K = operand.shape
    across, down = ceil_div(K, STAGING_BLOCK), ceil_div(lines, STAGING_BLOCK)
    copy = empty(operand.base, (outer, inner, lines, across * STAGING_BLOCK))
    target = Operand.of(copy, copy.shape, copy.stride())
    launch(
        _copy_lines,
        outer * inner * down * across,
        copy.device,
        target=target.pointers(),
        source=operand.pointers(),
        inner_size=inner,
        num_lines=lines,
        K=K,
        BLOCK=STAGING_BLOCK,
        **pdl_options(device_info(copy.device)),
    )
    return target
