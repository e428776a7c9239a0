"""The tiled product, and the sum of its splits.

Both operands are read as [outer, inner, lines, depth]: two batch dimensions, then the left one's rows or the right
one's columns, then the dimension that is summed over. TMA sees a TRANSPOSED operand with the last two swapped.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import address_4d, load_float, store_tile


@triton.jit(do_not_specialize=["batch_count", "inner_count", "splits", "steps"])
def multiply_tiles(
    out: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    bias: tl.tensor,
    up_bias: tl.tensor,
    batch_count: tl.tensor,
    inner_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE_PART: tl.constexpr,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    HALVINGS: tl.constexpr,
    PERSISTENT: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`out` is [splits, batch, rows, columns]. Each split takes `steps` steps, and reads zeros past the depth.

    With a GATE_PART, the right operand's two inner matrices are a gate's weight and an up layer's, and a tile has
    COLUMNS of each. A PERSISTENT loop is flattened, so that a tile's last steps already load the next tile's first.
    """
    PARTS: tl.constexpr = 1 if GATE_PART is None else 2
    PIECES: tl.constexpr = 1 << HALVINGS
    row_tiles, column_tiles = tl.cdiv(row_count, ROWS), tl.cdiv(column_count, COLUMNS)
    tiles = row_tiles * column_tiles
    tl.assume(steps > 0)
    gdc_wait_and_launch(USE_GDC)

    for work in tl.range(tl.program_id(0), splits * batch_count * tiles, tl.num_programs(0), flatten=PERSISTENT):
        split, batch = work // tiles // batch_count, work // tiles % batch_count
        outer, inner = batch // inner_count, batch % inner_count
        row_tile, column_tile = _in_bands(work % tiles, row_tiles, column_tiles, BAND)
        row, column = row_tile * ROWS, column_tile * COLUMNS

        sums = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
        for step in range(steps):
            at = (split * steps + step) * DEPTH
            rows = _load(left, outer, inner, row, at, row_count, depth, 1, ROWS, DEPTH, LEFT_TRANSPOSED)
            columns = _load(
                right, outer, inner, column, at, column_count, depth, PARTS, COLUMNS, DEPTH, RIGHT_TRANSPOSED
            )
            sums = accumulate(rows, columns.T, PRECISION, sums)

        pieces = _halved(sums, HALVINGS + PARTS - 1)
        for PIECE in tl.static_range(PIECES):
            first = column + PIECE * (COLUMNS // PIECES)
            if PARTS == 2:
                gate = _biased(pieces[GATE_PART * PIECES + PIECE], bias, first, column_count)
                up = _biased(pieces[(1 - GATE_PART) * PIECES + PIECE], up_bias, first, column_count)
                result = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
            else:
                result = with_activation(_biased(pieces[PIECE], bias, first, column_count), ACTIVATION)
            _store(out, split, batch, row, first, row_count, column_count, result)


@triton.jit
def _in_bands(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles run down a band of rows before they move right, so that those of one wave share their operands in L2."""
    top, within = tile // (BAND * column_tiles) * BAND, tile % (BAND * column_tiles)
    height = tl.minimum(row_tiles - top, BAND)
    return top + within % height, within // height


@triton.jit
def _load(
    operand: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    line: tl.tensor,
    at: tl.tensor,
    line_count: tl.tensor,
    depth: tl.tensor,
    PARTS: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """[PARTS * LINES, DEPTH]. Parts are the same lines of successive inner matrices, and are never transposed."""
    if isinstance(operand, tl.tensor_descriptor):
        # TMA takes no stride of 0, so a dimension that is broadcast has size 1.
        outer, inner = tl.minimum(outer, operand.shape[0] - 1), tl.minimum(inner, operand.shape[1] - 1)
        if TRANSPOSED:
            tile = operand.load([outer, inner, at, line]).reshape(DEPTH, LINES).T
        else:
            tile = operand.load([outer, inner, line, at]).reshape(PARTS * LINES, DEPTH)
    else:
        places, depths = tl.arange(0, PARTS * LINES)[:, None], at + tl.arange(0, DEPTH)[None, :]
        lines = line + places
        if PARTS > 1:
            inner, lines = places // LINES, line + places % LINES
        tile = tl.load(address_4d(operand, outer, inner, lines, depths), (lines < line_count) & (depths < depth), 0.0)
    return tile


@triton.jit
def _halved(tile: tl.tensor, HALVINGS: tl.constexpr) -> tl.tuple:
    """The tile's columns in pieces, left to right. Each value stays in its register."""
    pieces: tl.tuple = (tile,)
    for LEVEL in tl.static_range(HALVINGS):
        halves: tl.tuple = ()
        for PIECE in tl.static_range(1 << LEVEL):
            first, second = (
                pieces[PIECE].reshape(tile.shape[0], 2, tile.shape[1] // (2 << LEVEL)).permute(0, 2, 1).split()
            )
            halves += (first, second)
        pieces = halves
    return pieces


@triton.jit
def _biased(sums: tl.tensor, bias: tl.tensor, first: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    if bias is not None:
        columns = first + tl.arange(0, sums.shape[1])
        sums += load_float(bias + columns, columns < column_count)[None, :]
    return sums


@triton.jit
def _store(
    out: tl.tuple,
    split: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        # The copy goes on under the next tile's products. Only the next store waits for it.
        out.store([split, batch, row, column], tile.to(out.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        store_tile(out, split, batch, row, row_count, column_count, tile, column)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    out: tl.tensor,
    split_sums: tl.tensor,
    bias: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    column_count: tl.tensor,
    ACTIVATION: tl.constexpr,
    VALUES: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Adds the splits up in order, so that every call gives the same bits. A product of no depth has none."""
    places = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    inside = places < count
    gdc_wait_and_launch(USE_GDC)
    sums = tl.zeros((VALUES,), tl.float32)
    if split_sums is not None:
        for split in tl.range(splits, loop_unroll_factor=4):
            sums += tl.load(split_sums + tl.cast(split, tl.int64) * count + places, inside, 0.0)
    if bias is not None:
        sums += load_float(bias + places % column_count, inside)
    tl.store(out + places, with_activation(sums, ACTIVATION), inside)
