"""The grouped product: each tile of sorted rows times its expert's weight.

The gather of tokens, the bias, the gate and the scatter back to pair order are all options of one kernel, so that none
of them takes a pass over memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated, gating_arguments
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float, load_tile, tile_source, tma_can_read
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.schedule import Schedule, read_tile, schedule_tiles
from opweld.custom_ops.moe.experts.weight_grad import bias_gradient, weight_gradient
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.experts import is_transposed

# Row tiles that run together against the same weight columns, which keeps both operands in L2.
ROW_TILES_PER_BAND = tl.constexpr(8)


@triton.jit
def _load_weight(
    weight: tl.tuple,
    expert: tl.tensor,
    part: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A [DEPTH, COLUMNS] tile, read along whichever dimension is contiguous."""
    if TRANSPOSED:
        tile = load_tile(weight, expert, part, depth, column, INPUTS, WIDTH, DEPTH, COLUMNS)
    else:
        tile = load_tile(weight, expert, part, column, depth, WIDTH, INPUTS, COLUMNS, DEPTH).T
    return tile


@triton.jit
def _finish(
    product: tl.tensor,
    projection: tl.tensor,
    bias: tl.tuple,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    rows_inside: tl.tensor,
    columns_inside: tl.tensor,
    EXPERTS: tl.constexpr,
    PROJECTION_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Add the bias, clear the rows of no expert, and keep the result for backward if asked."""
    if bias is not None:
        product += load_float(address_2d(bias, tl.minimum(expert, EXPERTS - 1), columns), columns_inside)
    product = tl.where(expert < EXPERTS, product, 0.0)
    if projection is not None:
        tl.store(projection + rows.to(tl.int64) * PROJECTION_WIDTH + columns, product, rows_inside & columns_inside)
    return product


@triton.jit(do_not_specialize=["row_count"])
def _grouped_gemm(
    out: tl.tensor,
    projection: tl.tensor,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    dst_src: tl.tensor,
    table: tl.tensor,
    row_count: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    SCATTER: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """With GATE "halves" a program multiplies by two tiles of COLUMNS, one from each half of the weight."""
    WIDTH: tl.constexpr = 2 * OUTPUTS if GATE == "interleaved" else OUTPUTS
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_tiles = tl.load(table)

    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=FLATTEN):
        first_tile = tile // (ROW_TILES_PER_BAND * COLUMN_TILES) * ROW_TILES_PER_BAND
        band_height = tl.minimum(row_tiles - first_tile, ROW_TILES_PER_BAND)
        within = tile - first_tile * COLUMN_TILES
        expert, first_row, end = read_tile(table, first_tile + within % band_height)
        first_column = within // band_height * COLUMNS
        owner = tl.minimum(expert, EXPERTS - 1)
        if PAIRS_PER_INPUT is not None:
            # Rows past the end repeat the last one, so that the loop loads without a row mask.
            tokens = tl.load(dst_src + tl.minimum(first_row + tl.arange(0, ROWS), end - 1)) // PAIRS_PER_INPUT

        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            if PAIRS_PER_INPUT is None:
                inputs = load_tile(x, 0, 0, first_row, depth, row_count, INPUTS, ROWS, DEPTH)
            else:
                channels = depth + tl.arange(0, DEPTH)[None, :]
                inside = channels < INPUTS if INPUTS % DEPTH else tl.full((1, DEPTH), True, tl.int1)
                inputs = tl.load(address_4d(x, 0, 0, tokens[:, None], channels), inside, 0.0)
            weights = _load_weight(weight, owner, 0, first_column, depth, WIDTH, INPUTS, COLUMNS, DEPTH, TRANSPOSED)
            product = accumulate(inputs, weights, PRECISION, product)
            if GATE == "halves":
                weights = _load_weight(weight, owner, 1, first_column, depth, WIDTH, INPUTS, COLUMNS, DEPTH, TRANSPOSED)
                up = accumulate(inputs, weights, PRECISION, up)

        rows, columns = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
        present, in_width = rows < end, columns < WIDTH
        product = _finish(product, projection, bias, expert, rows, columns, present, in_width, EXPERTS, 2 * OUTPUTS)
        if GATE == "halves":
            up = _finish(up, projection, bias, expert, rows, OUTPUTS + columns, present, in_width, EXPERTS, 2 * OUTPUTS)
            result = gated(product, up, alpha, limit, up_offset, ACTIVATION)
        elif GATE == "interleaved":
            gate, up = product.reshape(ROWS, COLUMNS // 2, 2).split()
            result = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
        else:
            result = product

        if SCATTER:
            rows = tl.load(dst_src + rows, present, 0)
        outputs = first_column // COLUMNS * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        tl.store(out + rows.to(tl.int64) * OUTPUTS + outputs, result, present & (outputs < OUTPUTS))


class Gate(NamedTuple):
    activation: str
    alpha: float
    limit: float | None
    up_offset: float
    interleaved: bool

    def arguments(self) -> dict[str, Any]:
        return gating_arguments(self.activation, self.alpha, self.limit, self.up_offset)


class SortedRows:
    """Rows sorted by expert, and the products over them."""

    def __init__(self, sizes: Tensor, row_count: int, dst_src: Tensor | None, cover_leftovers: bool) -> None:
        self.sizes, self.row_count, self.dst_src, self.cover_leftovers = sizes, row_count, dst_src, cover_leftovers
        self._schedule: Schedule | None = None

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        pairs_per_input: int | None = None,
        gate: Gate | None = None,
        projection: Tensor | None = None,
        scatter: bool = False,
    ) -> None:
        """Write `x @ weight[e].T + bias[e]` to `out`.

        With `pairs_per_input`, x has a row for each token. A `gate` halves the width, and `projection` receives what
        went into it. With `scatter`, `out` is in pair order.
        """
        gpu, (experts, _, inputs), outputs = device_info(x.device), weight.shape, out.shape[1]
        gathers, widens = pairs_per_input is not None, out.dtype != x.dtype
        tiles = config.gemm_tiles(gpu, x.dtype, self.row_count, experts, gathers, widens)
        if self._schedule is None or self._schedule.rows_per_tile != tiles.rows:
            self._schedule = schedule_tiles(self.sizes, self.row_count, tiles.rows, self.cover_leftovers)

        layout = None if gate is None else "interleaved" if gate.interleaved else "halves"
        parts = 2 if layout == "halves" else 1
        columns, transposed = tiles.columns // parts, is_transposed(weight)
        matrices = weight.unflatten(1, (parts, weight.shape[1] // parts))
        work = self._schedule.most_tiles * ceil_div(matrices.shape[2], columns)
        matrices, tile = (matrices.mT, (tiles.depth, columns)) if transposed else (matrices, (columns, tiles.depth))
        tma, x = gpu.has_tma and x.dtype != torch.float32, x[None, None]
        launch(
            _grouped_gemm,
            min(work, gpu.num_sms * tiles.programs_per_multiprocessor or work),
            x.device,
            out=out,
            projection=projection,
            x=tile_source(x, tiles.rows, tiles.depth, tma and pairs_per_input is None and tma_can_read(x)),
            weight=tile_source(matrices, *tile, tma and tma_can_read(matrices)),
            bias=strided(bias),
            dst_src=self.dst_src,
            table=self._schedule.table,
            row_count=self.row_count,
            **(gate or _NO_GATE).arguments(),
            GATE=layout,
            PAIRS_PER_INPUT=pairs_per_input,
            SCATTER=scatter,
            EXPERTS=experts,
            OUTPUTS=outputs,
            INPUTS=inputs,
            TRANSPOSED=transposed,
            PRECISION=dot_precision(x.dtype),
            ROWS=tiles.rows,
            COLUMNS=columns,
            DEPTH=tiles.depth,
            FLATTEN=tiles.flatten,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )


_NO_GATE = Gate("silu", 1.0, None, 0.0, interleaved=False)


def group_gemm(out: Tensor, x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None) -> None:
    SortedRows(sizes, x.shape[0], None, cover_leftovers=True).multiply(out, x, weight, bias)


def group_gemm_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    weight_grads: bool,
) -> None:
    grad_x, grad_weight, grad_bias = outputs
    group_gemm(grad_x, grad, weight.mT, sizes, None)
    if weight_grads:
        weight_gradient(grad_weight, grad, x, sizes)
        if bias is not None:
            bias_gradient(grad_bias, grad, sizes)
