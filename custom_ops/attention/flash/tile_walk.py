"""Which tiles a program visits, and in which order programs run.

A program owns one tile of queries (or of keys) and walks a line of the other side's tiles. The line has a run of tiles
that are wholly visible, which take no masking at all, and edge tiles, which are masked element by element. Hidden
tiles are on neither list. The line comes from arithmetic on the band, or from a plan in the mask's summary.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_3d
from opweld.fake_impls import flash as layout

SUMMARY_BLOCK = tl.constexpr(layout.SUMMARY_BLOCK)
PLAN_HEADER = tl.constexpr(layout.PLAN_HEADER)


@triton.jit
def locate_program(tiles: tl.tensor, section: tl.tensor, SLABS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`locate_job` where each job has a program for each of its slabs."""
    return locate_job(tl.program_id(0) // SLABS, tl.num_programs(0) // SLABS, tiles, section)


@triton.jit
def locate_job(job: tl.tensor, jobs: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A job's head, counted across the batch, and the rank of its tile.

    Heads run in sections whose operands fit in L2. Within a section all tiles of rank 0 start first, so that under a
    causal mask the longest lines do not come last and leave the GPU waiting for them.
    """
    first_head = job // (section * tiles) * section
    within = job - first_head * tiles
    heads = tl.minimum(section, jobs // tiles - first_head)
    return first_head + within % heads, within // heads


@triton.jit
def summary_offsets(q_len: tl.tensor, k_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a summary's column plans and its shifts begin."""
    q_blocks, k_blocks = tl.cdiv(q_len, SUMMARY_BLOCK).to(tl.int64), tl.cdiv(k_len, SUMMARY_BLOCK).to(tl.int64)
    column_plans = q_blocks * (PLAN_HEADER + k_blocks)
    return column_plans, column_plans + k_blocks * (PLAN_HEADER + q_blocks)


@triton.jit
def load_shifts(summary: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, extent: tl.tuple) -> tl.tensor:
    if summary is None:
        shifts = (rows * 0).to(tl.float32)  # In the rows' layout, which Gluon needs.
    else:
        _, first = summary_offsets(extent[0], extent[1])
        bits = tl.load(address_3d(summary, batch, head, first + rows), rows < extent[0], 0)
        shifts = bits.to(tl.float32, bitcast=True)
    return shifts


@triton.jit
def find_line(
    summary: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    extent: tl.tuple,
    OWN: tl.constexpr,
    TILE: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The line of the OWN positions from `first`: the count of full tiles, that of edge tiles, and where they are."""
    q_len, k_len, lowest, highest = extent
    if OWNS_KEYS:
        own_length, length, lowest, highest = k_len, q_len, -highest, -lowest
    else:
        own_length, length = q_len, k_len

    if summary is None:
        last = tl.minimum(first + OWN, own_length) - 1
        begin = tl.maximum(first + lowest, 0) // TILE
        end = tl.maximum(tl.cdiv(_clip(last + highest + 1, 0, length), TILE), begin)
        full_begin = _clip(tl.cdiv(last + lowest, TILE), begin, end)
        full_end = _clip(tl.minimum(first + highest + 1, length) // TILE, full_begin, end)
        edge_count = (full_begin - begin) + (end - full_end)
        line = (full_end - full_begin, edge_count, full_begin, begin, full_end)
    else:
        # A summary is an argument like any other, so nothing read from it may lead outside a tensor.
        SPLIT: tl.constexpr = SUMMARY_BLOCK // TILE
        blocks = tl.cdiv(length, SUMMARY_BLOCK)
        offset = (first // SUMMARY_BLOCK).to(tl.int64) * (PLAN_HEADER + blocks)
        if OWNS_KEYS:
            offset += summary_offsets(q_len, k_len)[0]
        plan = address_3d(summary, batch, head, offset)
        full_begin = _clip(tl.load(plan), 0, blocks) * SPLIT
        full_end = _clip(tl.load(plan + 1), 0, blocks) * SPLIT
        edge_count = _clip(tl.load(plan + 2), 0, blocks) * SPLIT
        line = (full_end - full_begin, edge_count, full_begin, plan + PLAN_HEADER, blocks)
    return line


@triton.jit
def tile_start(line: tl.tuple, step: tl.tensor, TILE: tl.constexpr, EDGE: tl.constexpr) -> tl.tensor:
    """The first position of the line's `step`th full or edge tile."""
    step = tl.cast(step, tl.int32)
    if not EDGE:
        tile = line[2] + step
    elif line[3].dtype.is_ptr():
        SPLIT: tl.constexpr = SUMMARY_BLOCK // TILE
        block = tl.load(line[3] + step // SPLIT, step < line[1], 0)
        tile = _clip(block, 0, line[4] - 1) * SPLIT + step % SPLIT
    else:
        tile = line[3] + step
        tile = tl.where(tile < line[2], tile, tile - line[2] + line[4])
    return tile * TILE


@triton.jit
def _clip(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, lowest), highest)
