"""The grouped product with quantised weights, and the experts as two of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gating_arguments
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.quantized.product import gate_halves, multiply, strips_of
from opweld.custom_ops.gemm.quantized.source import Source, source_of
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.moe.experts.combine import sum_pairs
from opweld.custom_ops.moe.experts.config import runs_unsorted
from opweld.custom_ops.moe.experts.schedule import Schedule, read_tile, schedule_tiles
from opweld.custom_ops.moe.experts.sort import sort_pairs
from opweld.custom_ops.moe.quantized import config
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


@triton.jit
def _quantized_grouped_gemm(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    ids: tl.tensor,
    dst_src: tl.tensor,
    table: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The tiles of rows are in `table`, or else each pair is one. `out` and `x` are in the order of the pairs."""
    GATED: tl.constexpr = ACTIVATION is not None
    EACH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    TILES: tl.constexpr = (WIDTH + EACH - 1) // EACH
    gdc_wait_and_launch(USE_GDC)
    row_tile, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    if table is None:
        expert, first_row, end = tl.load(ids + row_tile), row_tile, row_tile + 1
        if (expert < 0) | (expert >= EXPERTS):
            return
    else:
        if row_tile >= tl.load(table):
            return
        expert, first_row, end = read_tile(table, row_tile)
    pairs = first_row + tl.arange(0, ROWS)
    present, owner = pairs < end, tl.minimum(expert, EXPERTS - 1)
    if dst_src is not None:
        pairs = tl.load(dst_src + pairs, present, 0)

    strips, is_up = strips_of(tile, WIDTH, F, OUTPUTS, GATED)
    strips += tl.where(is_up, WIDTH // F.strip, 0)
    rows = address_2d(x, pairs // PAIRS_PER_INPUT, 0)
    result = multiply(
        weight, F, owner, strips, rows, (present, x[2]), 0, ROWS, F.inputs, SLICES, DEPTH, STAGES, PRECISION
    )
    if bias is not None:
        places = tl.arange(0, OUTPUTS)[:, None]
        columns = tile * EACH + places % EACH
        result += load_float(address_2d(bias, owner, places // EACH * WIDTH + columns), columns < WIDTH)
    if GATED:
        result = gate_halves(result, alpha, limit, up_offset, ACTIVATION)
    columns = tile * EACH + tl.arange(0, EACH)[:, None]
    pointers = out + pairs[None, :].to(tl.int64) * WIDTH + columns
    tl.store(pointers, tl.where(expert < EXPERTS, result, 0.0), present[None, :] & (columns < WIDTH))


class _Pairs:
    """Which expert each row goes to: by its id, or by the `sizes` of runs of rows that `dst_src` has sorted."""

    def __init__(self, count: int, ids: Tensor | None, sizes: Tensor | None, dst_src: Tensor | None = None) -> None:
        self.count, self.ids, self.sizes, self.dst_src = count, ids, sizes, dst_src
        self._schedule: Schedule | None = None

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: Source,
        bias: Tensor | None,
        *,
        pairs_per_input: int = 1,
        gating: tuple[Any, ...] | None = None,
    ) -> None:
        gpu, experts, width = device_info(x.device), weight.tensors[0].shape[0], out.shape[1]
        outputs = 2 * width if gating else width
        tiles = config.expert_tiles(gpu, x.dtype, weight.format, self.count, experts)
        if self.sizes is not None and (self._schedule is None or self._schedule.rows_per_tile != tiles.rows):
            self._schedule = schedule_tiles(self.sizes, self.count, tiles.rows, cover_leftovers=self.dst_src is None)
        launch(
            _quantized_grouped_gemm,
            (self._schedule.most_tiles if self._schedule else self.count) * ceil_div(outputs, tiles.outputs),
            x.device,
            out=out,
            x=strided(x),
            weight=weight.tensors,
            bias=strided(bias),
            ids=contiguous(self.ids),
            dst_src=self.dst_src,
            table=self._schedule.table if self._schedule else None,
            **(gating_arguments(*gating) if gating else NO_GATING),
            F=weight.format,
            PAIRS_PER_INPUT=pairs_per_input,
            EXPERTS=experts,
            WIDTH=width,
            ROWS=tiles.rows,
            OUTPUTS=tiles.outputs,
            SLICES=tiles.slices,
            DEPTH=tiles.depth,
            STAGES=tiles.stages,
            PRECISION=dot_precision(x.dtype),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **pdl_options(gpu),
        )


def quantized_group_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, outputs: int, sizes: Tensor, bias: Tensor | None
) -> None:
    if out.numel():
        _Pairs(x.shape[0], None, sizes).multiply(out, x, source_of(weight, layout, x.shape[1]), bias)


def quantized_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_layout: str,
    w2_layout: str,
    width: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *rest: Any,
) -> None:
    gating, (interleaved, residual) = rest[:4], rest[4:]
    experts, hidden_size, top_k, count = w2.shape[0], x.shape[1], topk_ids.shape[1], topk_ids.numel()
    hidden, results = empty(x, (count, width)), empty(x, (count, hidden_size))
    if count:
        if runs_unsorted(count, top_k, experts):
            pairs = _Pairs(count, topk_ids, None)
        else:
            dst_src, sizes = sort_pairs(topk_ids, experts)
            pairs = _Pairs(count, None, sizes, dst_src)
        first = source_of(w13, w13_layout, hidden_size)
        if interleaved or width % first.format.strip:
            # A tile takes whole strips of the gate and of the up layer, and these weights have none.
            both = empty(x, (count, 2 * width), torch.float32)
            pairs.multiply(both, x, first, b13, pairs_per_input=top_k)
            glu.gated_activation(
                hidden, *((both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)), *gating
            )
        else:
            pairs.multiply(hidden, x, first, b13, pairs_per_input=top_k, gating=gating)
        pairs.multiply(results, hidden, source_of(w2, w2_layout, width), b2)
    sum_pairs(out, results, topk_ids, experts, topk_weights, residual)
