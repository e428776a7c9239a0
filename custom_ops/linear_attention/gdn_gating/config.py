"""Tiles of the gating kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# Up to here, reading the weights from L2 for every token beats a few programs that each read all of them.
FEW_TOKENS = 16


@dataclass(frozen=True)
class GatingTiles:
    block_m: int
    block_h: int
    block_k: int
    num_warps: int
    num_stages: int = 1


def gemv_tiles(K: int) -> GatingTiles:
    """A model's whole row is loaded in one step, so that a program waits for memory once."""
    block_k = min(power_of_two_above(K, least=256), 8192)
    return GatingTiles(1, 1, block_k, block_k // 256)


def gemm_tiles(gpu: DeviceInfo, M: int, num_heads: int, element_size: int) -> GatingTiles:
    """Every program reads the weights, so each takes as many tokens as still leave one for every SM."""
    block_h = min(power_of_two_above(num_heads, least=8), 64)
    block_m = min(power_of_two_above(ceil_div(M, gpu.num_sms), least=16), 128)
    if element_size == 4:
        return GatingTiles(min(block_m, 64), block_h, 32, 4, 3)
    block_k = 128 if gpu.is_hopper else 64
    stage_bytes = (2 * block_h + block_m) * block_k * element_size
    return GatingTiles(block_m, block_h, block_k, max(block_h // 8, 4), min(gpu.shared_memory // stage_bytes, 6))
