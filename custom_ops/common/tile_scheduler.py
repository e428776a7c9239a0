"""The order in which a GEMM's programs take the tiles of its output."""

import triton
import triton.language as tl


@triton.jit
def grouped_tile(
    tile_id: tl.tensor, num_pid_m: tl.tensor, num_pid_n: tl.tensor, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`pid_m` and `pid_n`. Tiles run down GROUP_M rows before they move right, so a wave shares its operands in L2."""
    num_pid_in_group = GROUP_M * num_pid_n
    group_id = tile_id // num_pid_in_group
    first_pid_m = group_id * GROUP_M
    group_size_m, in_group = tl.minimum(num_pid_m - first_pid_m, GROUP_M), tile_id - group_id * num_pid_in_group
    return first_pid_m + in_group % group_size_m, in_group // group_size_m
