"""Tiles of the lightning indexer, and the limits of its quantiser."""

from typing import NamedTuple

import torch

from opweld.custom_ops.attention.kv_cache.codec_reference import LARGEST_CODE
from opweld.custom_ops.attention.sparse.plan import Work, slots_for
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above
from opweld.fake_impls.paging import MOST_POSITIONS

SCORE_BYTES = 128 << 20
"""Of one chunk of queries. Its lists of candidates take as much again."""
KEYS = 64
QUANTIZED_ELEMENTS = 2048
# Neither a scale nor its reciprocal is ever zero or infinite.
SCALE_RANGES = {torch.float32: (2.0**-126, 2.0**126), torch.float16: (2.0**-24, 65504.0)}


class ScoreTiles(NamedTuple):
    queries: int
    heads: int
    channels: int
    keys: int
    warps: int
    stages: int
    resident: int
    """Programs that share a multiprocessor."""


class SelectTiles(NamedTuple):
    block: int
    """Scores that are read in a step."""
    lanes: int
    """Ranks that are held in registers."""
    warps: int


def score_tiles(gpu: DeviceInfo, dtype: torch.dtype, heads: int, size: int, q_len: int) -> ScoreTiles:
    """`q_len` is a sequence's mean number of queries. Those of a program share each tile of keys."""
    channels = power_of_two_above(size, least=64)
    row_bytes = channels * (2 if is_emulated(gpu, dtype) else dtype.itemsize)
    if dtype == torch.float32 or row_bytes > 256:
        return ScoreTiles(1, 16 if row_bytes > 512 or heads <= 16 else 64, channels, 16, 4, 1, 4)
    if q_len < 4:
        return ScoreTiles(1, 64, channels, KEYS, 4, 5 if gpu.is_hopper else 3, 4)
    if gpu.is_hopper:
        return ScoreTiles(4 if row_bytes <= 128 else 2, 64, channels, KEYS, 4, 5, 2)
    return ScoreTiles(2, 64, channels, KEYS, 4, 3, 2)


def select_tiles(gpu: DeviceInfo, queries: int, capacity: int, count: int) -> SelectTiles:
    """With twice `count` lanes, about 1.4 times `count` scores reach the lanes' bound, and so fit them."""
    lanes = power_of_two_above(2 * count, least=128)
    if queries <= gpu.num_sms and capacity > 4096:
        return SelectTiles(8192, lanes, max(lanes // 256, 8))
    block = 4096 if capacity > 8192 else 2048 if capacity > 1024 else 512
    return SelectTiles(max(block, lanes), lanes, max(lanes // 512, 4))


def chunk_of(row_length: int, tiles: ScoreTiles) -> int:
    """How many queries are scored at a time."""
    return max(SCORE_BYTES // (4 * row_length * tiles.queries), 1) * tiles.queries


def parts_of(gpu: DeviceInfo, groups: int, key_tiles: int, tiles: ScoreTiles) -> int:
    """Into how many parts the keys of each group of queries are cut, where there is no plan."""
    waves = 1 if tiles.queries == 1 else 2
    return max(min(waves * tiles.resident * gpu.num_sms // groups, key_tiles // 2), 1)


def planned_slots(gpu: DeviceInfo, tokens: int) -> int:
    return slots_for(tokens, 4 * gpu.num_sms)


def work_of(ratio: int) -> Work:
    return Work(window=0, ratio=ratio, entries=MOST_POSITIONS, tile=KEYS)


def is_emulated(gpu: DeviceInfo, dtype: torch.dtype) -> bool:
    """Whether FP8 codes are widened to float16 by hand. Before sm_89, Triton refuses even pointers to them."""
    return dtype in (torch.float8_e4m3fn, torch.uint8) and gpu.arch < 89


def largest_code(dtype: torch.dtype) -> float:
    return LARGEST_CODE["int8" if dtype == torch.int8 else "fp8"]
