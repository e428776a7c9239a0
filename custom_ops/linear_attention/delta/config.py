"""Tiles of the gated delta rule's kernels."""

from dataclasses import dataclass, replace

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# Triton 3.6 and its assembler get some chains of warpgroup products wrong: keys of 20 gave a wrong gradient of q. So
# only these sizes of keys and values use them, and the tests run each on the GPU. The rest keep to tiles of fewer rows.
WARPGROUP_SIZES = ((64, 64), (64, 128), (128, 128), (128, 256))
_WARPGROUP_ROWS = 64
LISTED_SEQUENCES = 1024
# The waves of programs in an update's scan. More would share uneven sequences better, and cost more where few are long.
_SCAN_WAVES = 8


@dataclass(frozen=True)
class Tiles:
    block_v: int
    """Channels of the values that a program, or a step of its loop, takes."""
    num_warps: int
    num_stages: int = 1


@dataclass(frozen=True)
class ChunkTiles:
    block_t: int
    block_k: int
    """All the channels of a key, padded."""
    scan: Tiles
    gradients: Tiles
    solved_channels: int = 0
    """With a decay for each channel, how many the solving kernel takes at a time."""
    differentiated_channels: int = 0

    @property
    def uses_warpgroups(self) -> bool:
        return self.block_t == _WARPGROUP_ROWS


def chunk_tiles(gpu: DeviceInfo, dtype: torch.dtype, key_size: int, value_size: int, aligned: bool) -> ChunkTiles:
    block_k = power_of_two_above(key_size, least=16)
    if dtype == torch.float32:
        return ChunkTiles(16 if block_k > 128 else 32, block_k, Tiles(16, 4), Tiles(16, 8))
    if gpu.is_hopper and aligned and (key_size, value_size) in WARPGROUP_SIZES:
        return ChunkTiles(_WARPGROUP_ROWS, block_k, Tiles(_WARPGROUP_ROWS, 4, 3), Tiles(min(value_size, 128), 4))
    return ChunkTiles(32, block_k, Tiles(32, 4, 2 if block_k > 128 else 3), Tiles(32, 8 if block_k > 128 else 4))


def kda_tiles(gpu: DeviceInfo, dtype: torch.dtype, key_size: int, value_size: int, aligned: bool) -> ChunkTiles:
    """For a decay for each channel. Only bfloat16 uses warpgroups, as the pairs of the others are float32 operands."""
    tiles = chunk_tiles(gpu, dtype, key_size, value_size, aligned and dtype == torch.bfloat16)
    gradients = Tiles(_WARPGROUP_ROWS, 4, 2) if tiles.uses_warpgroups else Tiles(tiles.gradients.block_v, 4)
    solved = min(tiles.block_k, 64 if dtype == torch.bfloat16 else 32)
    return replace(tiles, gradients=gradients, solved_channels=solved, differentiated_channels=max(solved // 2, 16))


def backward_scan_stages(tiles: ChunkTiles, per_channel: bool, state_dtype: torch.dtype) -> int:
    """Float32 states pass through shared memory, where they leave no room for three stages with two sets of keys."""
    return min(tiles.scan.num_stages, 2) if per_channel and state_dtype == torch.float32 else tiles.scan.num_stages


def scan_lanes(gpu: DeviceInfo, programs_per_sequence: int, most_sequences: int) -> int:
    """How many of an update's long sequences get programs of their own."""
    return min(ceil_div(_SCAN_WAVES * gpu.num_sms, programs_per_sequence), most_sequences)


def stored_state_dtype(dtype: torch.dtype, has_both_ends: bool) -> torch.dtype:
    """For the chunks' states and their gradients, whose inner product is a term of g's gradient.

    With an initial state and a gradient of the final one, most of both may have passed through no 16-bit product, and
    storing them would be that term's only rounding. In float16, a small state would also underflow.
    """
    return dtype if dtype == torch.bfloat16 and not has_both_ends else torch.float32


def recurrent_tiles(key_size: int) -> Tiles:
    """The same for every batch and length, so that a state does not depend on how its tokens were grouped."""
    return Tiles(64 if key_size <= 128 else 32, 4)
