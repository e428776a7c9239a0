"""The order in which tiles run. A tile is one block of a head's queries or, for dK and dV, of its keys."""

import triton
import triton.language as tl


@triton.jit
def schedule_program(
    num_blocks: tl.tensor, l2_swizzle: tl.tensor, SPLIT_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`schedule_tile` where each tile has SPLIT_D programs."""
    return schedule_tile(tl.program_id(0) // SPLIT_D, tl.num_programs(0) // SPLIT_D, num_blocks, l2_swizzle)


@triton.jit
def schedule_tile(
    tile_idx: tl.tensor, total_tiles: tl.tensor, num_blocks: tl.tensor, l2_swizzle: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's head, counted across the batch, and its rank among that head's `num_blocks`.

    Heads run `l2_swizzle` at a time, so that their operands fit in L2. Among those all tiles of rank 0 start first, so
    that under a causal mask the longest tiles do not come last and leave the GPU waiting for them. With None, each
    head's tiles follow one another.
    """
    if l2_swizzle is None:
        flat_head, rank = tile_idx // num_blocks, tile_idx % num_blocks
    else:
        first_head = tile_idx // (l2_swizzle * num_blocks) * l2_swizzle
        within = tile_idx - first_head * num_blocks
        heads = tl.minimum(l2_swizzle, total_tiles // num_blocks - first_head)
        flat_head, rank = first_head + within % heads, within // heads
    return flat_head, rank
