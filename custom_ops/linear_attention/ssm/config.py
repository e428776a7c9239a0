"""Tiles of Mamba-2's kernels."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# As in the delta rule, warpgroup products are kept to the head and state sizes that the tests run on a GPU.
WARPGROUP_SIZES = ((64, 64), (64, 128), (80, 128), (128, 128), (64, 256), (128, 256))
_WARPGROUP_ROWS = 64
LISTED_SEQUENCES = 1024
DISCRETIZED_HEADS = 16
# An SM has the registers for so many. Where they are two programs, each fills the other's waits.
_WARPS_PER_SM = 8
# A shorter segment would save less than the launch for its state costs.
_LEAST_SEGMENT_CHUNKS = 4
# A segment reads a state for each one before it.
_MOST_SEGMENTS = 16
# More waves of programs would share uneven varlen sequences better, and cost more where few are long.
_VARLEN_WAVES = 4


@dataclass(frozen=True)
class ChunkTiles:
    block_t: int
    block_p: int
    block_n: int
    """The whole state size, padded."""
    num_warps: int
    num_stages: int

    @property
    def uses_warpgroups(self) -> bool:
        return self.block_t == _WARPGROUP_ROWS

    def wave(self, gpu: DeviceInfo) -> int:
        """How many programs run at once."""
        return gpu.num_sms * _WARPS_PER_SM // self.num_warps


def chunk_tiles(gpu: DeviceInfo, dtype: torch.dtype, head_size: int, state_size: int) -> ChunkTiles:
    block_n = power_of_two_above(state_size, least=16)
    if dtype == torch.float32:
        return ChunkTiles(16 if block_n > 128 else 32, 16, block_n, 8, 1)
    if gpu.is_hopper and (head_size, state_size) in WARPGROUP_SIZES:
        return ChunkTiles(_WARPGROUP_ROWS, _WARPGROUP_ROWS, block_n, 8 if block_n > 128 else 4, 2)
    return ChunkTiles(32, 32, block_n, 8 if block_n > 128 else 4, 2)


def segment_chunks(wave: int, programs: int, chunks: int) -> int:
    """The length of a segment that fills the GPU with rows of so many chunks, if each segment has so many programs."""
    segments = min(max(wave // max(programs, 1), 1), _MOST_SEGMENTS)
    return max(ceil_div(chunks, segments), _LEAST_SEGMENT_CHUNKS)


def varlen_lanes(wave: int, programs: int, most_segments: int) -> int:
    """How many varlen segments get programs of their own."""
    return min(ceil_div(_VARLEN_WAVES * wave, max(programs, 1)), most_segments)


def summed_heads(wave: int, programs: int, heads: int) -> int:
    """How many of a group's heads one program adds up for the gradient of B or C, if whole groups make `programs`."""
    most = max(wave // max(programs, 1), 1)
    return heads // max(parts for parts in range(1, min(most, heads) + 1) if heads % parts == 0)


def recurrent_tile(head_size: int, state_size: int) -> tuple[int, int]:
    """The same for every batch, so that a sequence's results do not depend on the others."""
    block_n = power_of_two_above(state_size)
    return min(power_of_two_above(head_size), 256, 4096 // block_n), block_n
