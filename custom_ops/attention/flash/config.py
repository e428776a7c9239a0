"""Tiles of the attention kernels."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opweld.custom_ops.gemm.tiles import GemmTiles
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.flash import MAX_HEAD_SIZE, SUMMARY_BLOCK

# The scratch memory that saved probabilities and their gradients may take.
SAVED_BYTES = 1 << 30
# Narrow heads gain less from it, and so take no more than this many times the bytes of q.
SAVED_PER_QUERY_BYTE = 16
# Of the output, for each program that finds the row state.
STATE_VALUES = 4096
# Of tiles of keys, in a launch that saves those: the fewest that balance a causal one, and as many as are any use.
_FEWEST_WAVES, _MOST_WAVES = 1.9, 7.7


@dataclass(frozen=True)
class Problem:
    """What tiles depend on."""

    gpu: DeviceInfo
    dtype: torch.dtype
    width: int
    """The larger head size, padded to a power of two."""
    q_len: int
    mask_bytes: int
    """Of each entry of the mask; 0 without one."""


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    pipelines_mask_blocks: bool = True
    """Whether mask blocks are loaded ahead too. Their masks then take shared memory."""
    block_d: tuple[int, int] = (MAX_HEAD_SIZE, MAX_HEAD_SIZE)
    """The most channels of a key, and of a value, that a tile holds."""
    maxnreg: int | None = None


def forward_tiles(problem: Problem) -> Tiles:
    if problem.width > MAX_HEAD_SIZE:
        return _wide_tiles(problem, Tiles(128, 128, 8, 5, block_d=(64, 256)))
    if problem.dtype == torch.float32:
        return _float32_tiles(problem)
    if problem.q_len <= 16:
        return Tiles(16, 64 if problem.width <= 128 else 32, 4, 3 if problem.gpu.is_hopper else 2)
    if not problem.gpu.is_hopper:
        return Tiles(128, 64, 4, 2) if problem.width <= 64 else Tiles(64, 32, 4, 2)
    if problem.width > 128:
        return Tiles(128, 64, 8, 2, pipelines_mask_blocks=not problem.mask_bytes)
    # Two programs or more share an SM, so that one's softmax runs beside another's matmuls.
    if problem.width > 64:
        # Three stages leave no room for a mask. An additive one may be a bias, which makes every block a mask block.
        return Tiles(64, 64, 4, 2) if problem.mask_bytes > 1 else Tiles(64, 64, 4, 3, not problem.mask_bytes)
    return Tiles(64, 64, 4, 3) if problem.mask_bytes else Tiles(64, 128, 4, 2)


def tiles_that_save_probs(problem: Problem, tiles: Tiles, total_tiles: int, steps: int) -> int:
    """For each launch, in whole waves. With less than a wave, splits that compute their own scores fill the GPU."""
    fitting = SAVED_BYTES // (max(steps, 1) * tiles.block_m * tiles.block_n * problem.dtype.itemsize)
    wave = problem.gpu.num_sms
    return min(fitting // wave * wave, total_tiles) if steps and total_tiles >= wave else 0


def later_split_tiles(first: Tiles) -> Tiles:
    """Half the channels leave room for a third stage, without which no load would overlap a matmul."""
    return replace(first, num_stages=3, block_d=(64, 128)) if first.block_d[1] > 128 else first


def backward_query_tiles(problem: Problem) -> Tiles:
    if problem.width > MAX_HEAD_SIZE:
        return _wide_tiles(problem, Tiles(128, 64, 8, 2, block_d=(128, 128)))
    if problem.dtype == torch.float32:
        return _float32_tiles(problem)
    if problem.width > 128:
        return Tiles(64, 32, 4, 2) if problem.gpu.is_hopper else Tiles(32, 16, 4, 2)
    if not problem.gpu.is_hopper:
        return Tiles(64, 32, 4, 2)
    return Tiles(128, 64, 8, 3 if problem.mask_bytes <= 2 else 2) if problem.width > 64 else Tiles(64, 64, 4, 3)


def backward_key_tiles(problem: Problem) -> Tiles:
    if problem.width > MAX_HEAD_SIZE:
        return _wide_tiles(problem, Tiles(32, 128, 8, 2, block_d=(128, 128)))
    if problem.dtype == torch.float32:
        return _float32_tiles(problem)
    if problem.width > 128:
        return Tiles(32, 64, 8, 2) if problem.gpu.is_hopper else Tiles(16, 32, 4, 2)
    if not problem.gpu.is_hopper:
        return Tiles(32, 64, 4, 2)
    return Tiles(32, 64, 4, 3) if problem.width > 64 else Tiles(64, 64, 4, 3)


class Saving(NamedTuple):
    heads: int
    """That are saved at a time."""
    heads_per_split: int
    fills_the_gpu: bool


def saving_of(gpu: DeviceInfo, heads: int, num_queries_per_kv: int, fitting: int, key_tiles: int) -> Saving | None:
    """`heads` counts across the batch, and each has `key_tiles` programs. None if not even one head fits."""
    wanted = ceil_div(round(_MOST_WAVES * gpu.num_sms), key_tiles) * num_queries_per_kv
    if not (count := min(heads, wanted, fitting)):
        return None
    divisors = (size for size in range(num_queries_per_kv, 0, -1) if num_queries_per_kv % size == 0)
    size = next((size for size in divisors if count // size * key_tiles >= _FEWEST_WAVES * gpu.num_sms), None)
    return Saving(count // (size or 1) * (size or 1), size or 1, size is not None)


def saved_score_tiles(problem: Problem) -> Tiles:
    return Tiles(128, 128, 8, 4, block_d=(64, 64)) if problem.gpu.is_hopper else Tiles(64, 64, 4, 2, block_d=(64, 64))


def saved_product_tiles(gpu: DeviceInfo, width: int) -> GemmTiles:
    if not gpu.is_hopper:
        return GemmTiles(SUMMARY_BLOCK, min(width, 128), 32, 8, 3)
    return GemmTiles(SUMMARY_BLOCK, min(width, 256), 64, 8 if width > 128 else 4, 3 if width == 128 else 4)


def mask_gradient_tiles(problem: Problem) -> Tiles:
    """Each step loads all four operands anew, for another head or sequence."""
    side = 16 if problem.dtype == torch.float32 else 64
    return Tiles(side, side, 4, 2, block_d=(64, 64))


def l2_swizzle_heads(gpu: DeviceInfo, bytes_per_key_head: int, num_queries_per_kv: int) -> int:
    """Query heads whose streamed operands fit in half of L2, which is what one side of a split cache holds."""
    return min(max(gpu.l2_bytes // 2 // max(bytes_per_key_head, 1), 1), 1024) * num_queries_per_kv


def heads_per_dkdv_split(gpu: DeviceInfo, num_queries_per_kv: int, programs: int) -> int:
    """How many of a key head's query heads one program sums over, if one split for all of them gives `programs`.

    Splitting costs a pass over partial sums, and pays when there are too few programs to balance the GPU.
    """
    splits = (count for count in range(1, num_queries_per_kv + 1) if num_queries_per_kv % count == 0)
    return next((num_queries_per_kv // count for count in splits if programs * count >= 3 * gpu.num_sms), 1)


def bounds_per_step(count: int) -> int:
    """Two sizes only, so that new numbers of sequences compile nothing."""
    return 32 if count <= 64 else 1024


def _wide_tiles(problem: Problem, on_hopper: Tiles) -> Tiles:
    if problem.dtype == torch.float32:
        return Tiles(16, 16, 4, 1, block_d=(128, 128))
    return on_hopper if problem.gpu.is_hopper else Tiles(32, 32, 4, 2, block_d=(128, 128))


def _float32_tiles(problem: Problem) -> Tiles:
    return Tiles(32, 32, 4, 2) if problem.width <= 64 else Tiles(16, 16, 4, 1)
