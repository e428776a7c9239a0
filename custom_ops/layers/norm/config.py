"""Tiles of the norm kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above

# Rows up to these widths are held in registers and read once. Wider ones are read again after a statistics pass.
WIDEST_FORWARD_ROW = 16384
WIDEST_BACKWARD_ROW = 8192
WIDE_ROW_CHUNK = 4096
# The chunks whose sums one warp merges in a step: those of a row of 262,144.
MERGED_CHUNKS = 64

# For summing the programs' shares of a parameter's gradient. Wide rows have few shares, since each takes many programs.
PARTIALS_TILE = (128, 32)
WIDE_PARTIALS_TILE = (4, 1024)


@dataclass(frozen=True)
class NormTiles:
    rows: int
    columns: int
    warps: int
    stages: int = 1


def forward_tiles(width: int) -> NormTiles:
    columns = power_of_two_above(width) if width <= WIDEST_FORWARD_ROW else WIDE_ROW_CHUNK
    rows = min(max(2048 // columns, 1), 64)
    return NormTiles(rows, columns, warps=min(max(rows * columns // 512, 1), 16))


def backward_tiles(gpu: DeviceInfo, width: int, bytes_per_column: int) -> NormTiles:
    """One program on each multiprocessor, which loads as many tiles ahead as half its shared memory holds."""
    columns = power_of_two_above(width) if width <= WIDEST_BACKWARD_ROW else WIDE_ROW_CHUNK
    rows = min(max(4096 // columns, 1), 64)
    tiles_ahead = min(gpu.shared_memory // 2 // (rows * columns * bytes_per_column), 3)
    return NormTiles(rows, columns, warps=min(max(rows * columns // 512, 1), 16), stages=tiles_ahead + 1)
