"""The tiles of the 4-bit product by warpgroups, and how they are shared out."""

from typing import NamedTuple

from opweld.custom_ops.runtime.devices import DeviceInfo

MIN_ROWS = 65
"""Up to 64, the portable kernel is as fast or faster."""
SLOT = 128
"""The weights' rows that one warpgroup owns: a strip for each warp."""
CONSUMERS = 2
BLOCK_M, BLOCK_K, STAGES = 128, 128, 4
REDUCE_BLOCK_M = 16
# A split's partial sums take as long to write and to read as about two steps take to multiply.
_MIN_STEPS = 5


class Shares(NamedTuple):
    whole_tiles: int
    split_k: int
    """Of each of the other tiles."""


def shares_of(gpu: DeviceInfo, tiles: int, steps: int) -> Shares:
    """A last wave that would leave half of the GPU idle has its tiles split along K."""
    last_wave = tiles % gpu.num_sms
    split_k = min(gpu.num_sms // max(last_wave, 1), steps // _MIN_STEPS)
    return Shares(tiles - last_wave, split_k) if last_wave and split_k > 1 else Shares(tiles, 1)
