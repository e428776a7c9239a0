"""Tiles of attention over shared keys and values, and how its keys are split among programs."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.attention.sparse.plan import Work, plan_items
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.fake_impls.paging import MAX_POSITIONS


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


@dataclass(frozen=True)
class BackwardTiles:
    """Of heads, slots and channels, and the step along whichever of those a product sums."""

    block_m: int
    block_n: int
    block_d: int
    block_k: int
    num_warps: int
    num_stages: int


BACKWARD_SCRATCH_BYTES = 512 << 20

# Two more warpgroups join. The three start with equal shares of the registers, and then trade them.
WARPGROUPS = Tiles(64, 64, 4, 2, maxnreg=168)


def tiles_of(
    gpu: DeviceInfo, dtype: torch.dtype, heads: int, sizes: tuple[int, int], quantized: bool, aligned: bool
) -> Tiles:
    """`sizes` are the channels of a key that are also its value, and those that are not."""
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 1)
    decodes_to_its_dtype = dtype == torch.bfloat16 or not quantized
    is_regular = aligned and decodes_to_its_dtype and sizes in ((512, 0), (512, 64))
    if gpu.is_hopper and is_regular and heads > 16 and GLUON.is_on:
        return WARPGROUPS
    return Tiles(16, 32 if gpu.is_hopper else 16, 4, 2)


def backward_tiles(gpu: DeviceInfo, dtype: torch.dtype, heads: int) -> BackwardTiles:
    if dtype == torch.float32:
        return BackwardTiles(16, 32, 32, 32, 4, 2)
    block_m = min(power_of_two_above(heads, least=16), 128 if gpu.is_hopper else 64)
    return BackwardTiles(block_m, 128, 128, 64 if gpu.is_hopper else 32, 8 if block_m >= 64 else 4, 3)


def backward_chunk(dtype: torch.dtype, heads: int, slots: int, size: int) -> int:
    """How many tokens are differentiated at a time."""
    return max(BACKWARD_SCRATCH_BYTES // (slots * (heads * 2 * (4 + dtype.itemsize) + size * dtype.itemsize)), 1)


def even_items(gpu: DeviceInfo, tokens: int, heads: int, max_keys: int) -> int:
    """Without a plan, all tokens have as many splits as fill the GPU once. A split of one block would not pay."""
    return tokens * max(min(_resident(gpu, heads) // tokens, max_keys // (2 * WARPGROUPS.block_n)), 1)


def planned_items(gpu: DeviceInfo, tokens: int, heads: int) -> int:
    return plan_items(tokens, _resident(gpu, heads))


def work_of(ratio: int, top_k: int | None, window_left: int) -> Work:
    return Work(window_left + 1, ratio, MAX_POSITIONS if top_k is None else top_k, WARPGROUPS.block_n)


def _resident(gpu: DeviceInfo, heads: int) -> int:
    return max(gpu.num_sms // ceil_div(heads, WARPGROUPS.block_m), 1)
