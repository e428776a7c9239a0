"""Tiles of the mixture-of-experts kernels."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.gemm.tiles import GemmTiles
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above


@dataclass(frozen=True)
class Tiles(GemmTiles):
    """`block_n` is of the weight. A gated product has half as many outputs."""

    programs_per_sm: int = 0
    """Of a persistent grid; 0 launches one program for each tile."""
    flatten: bool = False


@dataclass(frozen=True)
class GemvTiles:
    block_n: int
    block_k: int
    num_warps: int


def by_warpgroups(gpu: DeviceInfo, dtype: torch.dtype, pairs: int, experts: int) -> bool:
    return sums_by_warpgroups(gpu, dtype) and pairs > 64 * experts


def sums_by_warpgroups(gpu: DeviceInfo, dtype: torch.dtype) -> bool:
    """For the weights' gradients, whose tiles do not depend on an expert's load."""
    return gpu.specializes_warps and dtype != torch.float32


def gemm_tiles(gpu: DeviceInfo, dtype: torch.dtype, pairs: int, experts: int, gathers: bool, widens: bool) -> Tiles:
    """Tiles of a grouped GEMM. They grow with an expert's mean load, since each expert pads its last tile."""
    load = pairs / experts
    if dtype == torch.float32:
        return Tiles(16 if load <= 16 else 64, 64, 32, 4, 2)
    if load <= 8:
        return Tiles(16, 64, 128, 4, 4)
    if load <= 24:
        return Tiles(32, 128, 64, 4, 4)
    if load <= 96:
        return Tiles(64, 128, 64, 4, 4 if gpu.is_hopper else 3)
    if not gpu.is_hopper:
        return Tiles(128, 128, 32, 4, 4)
    # A flattened loop loads the next tile during this one's epilogue, which it cannot do through a gather.
    # Those loads leave no shared memory in which to rearrange a result that is wider than the operands.
    return Tiles(128, 256, 64, 8, 4, programs_per_sm=1, flatten=not (gathers or widens))


def weight_grad_tiles(gpu: DeviceInfo, dtype: torch.dtype, tma: bool) -> tuple[GemmTiles, int]:
    """Also the tiles of a program's run. Longer runs would leave the GPU waiting for the busiest expert."""
    if dtype == torch.float32:
        return GemmTiles(64, 64, 16, 4, 2), 1
    if tma and gpu.is_hopper:
        return GemmTiles(128, 256, 32, 8, 6), 8
    return GemmTiles(128, 128, 32, 4, 4), 1


def runs_unsorted(pairs: int, top_k: int, experts: int) -> bool:
    """Whether so few pairs would share an expert that each may as well read its own weights."""
    return 0 < top_k <= 16 and pairs <= max(top_k, min(experts // 4, 32))


def first_gemv_tiles(transposed: bool) -> GemvTiles:
    return GemvTiles(32, 128, 4) if transposed else GemvTiles(1, 2048, 4)


def second_gemv_tiles(transposed: bool, top_k: int) -> GemvTiles:
    slots = power_of_two_above(top_k)
    return GemvTiles(16, 1024 // slots, 8) if transposed else GemvTiles(1, 2048 // slots, 2)
