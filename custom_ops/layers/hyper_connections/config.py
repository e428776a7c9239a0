"""Tiles of the hyper-connections' kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

THREADS = 128
_MOST_SPLITS, _PROGRAMS_PER_MULTIPROCESSOR = 32, 3


@dataclass(frozen=True)
class ProjectionTiles:
    tokens: int
    logits: int
    depth: int
    splits: int
    """The programs that share a token's channels. The logits are too few to fill the GPU without."""
    steps: int


def projection_tiles(gpu: DeviceInfo, tokens: int, logits: int, width: int, element_size: int) -> ProjectionTiles:
    """Hopper's warpgroups take 64 rows, and are then twice as fast as warps are on 32."""
    columns = power_of_two_above(logits, least=16)
    if gpu.is_hopper and tokens > 64 and element_size == 2:
        rows, depth = 64, 64
    else:
        rows, depth = 16 if tokens <= 16 else 32, 256 // element_size // ceil_div(columns, 64)
    wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * gpu.num_sms, ceil_div(tokens, rows))
    splits = min(power_of_two_above(wanted), _MOST_SPLITS, power_of_two_above(ceil_div(width, depth)))
    return ProjectionTiles(rows, columns, depth, splits, ceil_div(width, splits * depth))


def channel_tile(channels: int) -> int:
    """Sixteen bytes of each stream for a thread."""
    return min(power_of_two_above(channels), 8 * THREADS)
