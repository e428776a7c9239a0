"""Tiles of the norm kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above

# Rows up to these widths are held in registers and read once. Wider ones are read again: from L2 in forward.
WIDEST_FORWARD_ROW = 16384
WIDEST_BACKWARD_ROW = 8192
WIDE_ROW_CHUNK = 4096
# The chunks whose sums one warp merges in a step: those of a row of 262,144.
BLOCK_CHUNKS = 64

# For reducing the partial sums of a parameter's gradient. Wide rows have few, since each takes many programs.
PARTIALS_TILE = (128, 32)
WIDE_PARTIALS_TILE = (4, 1024)


@dataclass(frozen=True)
class NormTiles:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int = 1


def forward_tiles(N: int, modulated: bool) -> NormTiles:
    if N > WIDEST_FORWARD_ROW:
        return NormTiles(1, WIDE_ROW_CHUNK, 4)
    block_n = power_of_two_above(N)
    block_m = min(max(2048 // block_n, 1), 64)
    # A modulated layer norm has more arithmetic than its bytes hide, unless fewer warps repeat the reductions.
    elements_per_warp = 1024 if modulated else 512
    return NormTiles(block_m, block_n, num_warps=min(max(block_m * block_n // elements_per_warp, 1), 16))


def backward_tiles(gpu: DeviceInfo, N: int, bytes_per_column: int) -> NormTiles:
    """One program on each SM, which loads as many tiles ahead as half its shared memory holds."""
    block_n = power_of_two_above(N) if N <= WIDEST_BACKWARD_ROW else WIDE_ROW_CHUNK
    block_m = min(max(4096 // block_n, 1), 64)
    tiles_ahead = min(gpu.shared_memory // 2 // (block_m * block_n * bytes_per_column), 3)
    return NormTiles(block_m, block_n, num_warps=min(max(block_m * block_n // 512, 1), 16), num_stages=tiles_ahead + 1)
