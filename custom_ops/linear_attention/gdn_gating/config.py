"""Tiles of the gating kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# Up to here, reading the weights from L2 for every token beats a few programs that each read all of them.
FEW_TOKENS = 16


@dataclass(frozen=True)
class GatingTiles:
    rows: int
    heads: int
    depth: int
    warps: int
    stages: int = 1


def few_token_tiles(inputs: int) -> GatingTiles:
    """A model's whole row is loaded in one step, so that a program waits for memory once."""
    depth = min(power_of_two_above(inputs, least=256), 8192)
    return GatingTiles(1, 1, depth, depth // 256)


def many_token_tiles(gpu: DeviceInfo, rows: int, heads: int, element_size: int) -> GatingTiles:
    """Every program reads the weights, so each takes as many tokens as still leave one for every multiprocessor."""
    tile_heads = min(power_of_two_above(heads, least=8), 64)
    tile_rows = min(power_of_two_above(ceil_div(rows, gpu.num_sms), least=16), 128)
    if element_size == 4:
        return GatingTiles(min(tile_rows, 64), tile_heads, 32, 4, 3)
    depth = 128 if gpu.is_hopper else 64
    stage_bytes = (2 * tile_heads + tile_rows) * depth * element_size
    return GatingTiles(tile_rows, tile_heads, depth, max(tile_heads // 8, 4), min(gpu.shared_memory // stage_bytes, 6))
