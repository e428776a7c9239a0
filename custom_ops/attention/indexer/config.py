"""Tiles of the lightning indexer, and the limits of its quantiser."""

from typing import NamedTuple

import torch

from opweld.custom_ops.attention.kv_cache.codec_reference import LARGEST_CODE
from opweld.custom_ops.attention.sparse.plan import Work, plan_items
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above
from opweld.fake_impls.paging import MAX_POSITIONS

SCORE_BYTES = 128 << 20
"""Of one chunk of queries. Its lists of candidates take as much again."""
BLOCK_N = 64
ROW_ALIGNMENT = 16
"""A row of scores is read from a multiple of this and up to one, so that its loads are vectors."""
QUANTIZED_ELEMENTS = 2048
# Neither a scale nor its reciprocal is ever zero or infinite.
SCALE_RANGES = {torch.float32: (2.0**-126, 2.0**126), torch.float16: (2.0**-24, 65504.0)}


class ScoreTiles(NamedTuple):
    block_q: int
    block_h: int
    block_d: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int


class SelectTiles(NamedTuple):
    block_n: int
    """Scores that are read in a step."""
    lanes: int
    """Ranks that are held in registers."""
    num_warps: int


def score_tiles(gpu: DeviceInfo, dtype: torch.dtype, heads: int, size: int, q_len: int) -> ScoreTiles:
    """`q_len` is a sequence's mean number of queries. Those of a program share each block of keys."""
    block_d = power_of_two_above(size, least=64)
    row_bytes = block_d * (2 if is_emulated(gpu, dtype) else dtype.itemsize)
    if gpu.is_hopper and dtype.itemsize == 2 and row_bytes <= 512 and heads <= 32 and q_len >= 4:
        block_h, is_narrow = power_of_two_above(heads, least=16), row_bytes <= 256
        return ScoreTiles(128 // block_h, block_h, block_d, BLOCK_N, 4, 5 if is_narrow else 3, 2 if is_narrow else 1)
    if dtype == torch.float32 or row_bytes > 256:
        return ScoreTiles(1, 16 if row_bytes > 512 or heads <= 16 else 64, block_d, 16, 4, 1, 4)
    if q_len < 4:
        return ScoreTiles(1, 64, block_d, BLOCK_N, 4, 5 if gpu.is_hopper else 3, 4)
    if gpu.is_hopper:
        return ScoreTiles(4 if row_bytes <= 128 else 2, 64, block_d, BLOCK_N, 4, 5, 2)
    return ScoreTiles(2, 64, block_d, BLOCK_N, 4, 3, 2)


def select_tiles(gpu: DeviceInfo, queries: int, capacity: int, top_k: int) -> SelectTiles:
    """With twice `top_k` lanes, about 1.4 times `top_k` scores reach the lanes' bound, and so fit them."""
    lanes = power_of_two_above(2 * top_k, least=128)
    if queries <= gpu.num_sms and capacity > 4096:
        return SelectTiles(8192, lanes, max(lanes // 256, 8))
    block_n = 4096 if capacity > 8192 else 2048 if capacity > 1024 else 512
    return SelectTiles(max(block_n, lanes), lanes, max(lanes // 512, 4))


def chunk_of(row_length: int, tiles: ScoreTiles) -> int:
    """How many queries are scored at a time."""
    return max(SCORE_BYTES // (4 * row_length * tiles.block_q), 1) * tiles.block_q


def num_splits_for(gpu: DeviceInfo, num_q_blocks: int, num_n_blocks: int, tiles: ScoreTiles) -> int:
    """The splits of the keys of each block of queries, where there is no plan."""
    waves = 1 if tiles.block_q == 1 else 2
    return max(min(waves * tiles.programs_per_sm * gpu.num_sms // num_q_blocks, num_n_blocks // 2), 1)


def planned_items(gpu: DeviceInfo, num_tokens: int) -> int:
    return plan_items(num_tokens, 4 * gpu.num_sms)


def work_of(ratio: int) -> Work:
    return Work(window=0, ratio=ratio, entries=MAX_POSITIONS, block_n=BLOCK_N)


def is_emulated(gpu: DeviceInfo, dtype: torch.dtype) -> bool:
    """Whether FP8 codes are widened to float16 by hand. Before sm_89, Triton refuses even pointers to them."""
    return dtype in (torch.float8_e4m3fn, torch.uint8) and gpu.arch < 89


def largest_code(dtype: torch.dtype) -> float:
    return LARGEST_CODE["int8" if dtype == torch.int8 else "fp8"]
