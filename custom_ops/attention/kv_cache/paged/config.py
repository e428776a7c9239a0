"""Tiles of paged attention."""

from dataclasses import dataclass, replace

import torch
import triton

from opweld.custom_ops.attention.kv_cache.config import Tiles, attention_tiles
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div

# In blocks of keys. Below this, a split of a prefill tile would save less than its combine costs.
SMALLEST_PREFILL_SPLIT = 8
# Triton 3.9 buffers one more block of keys for tiles of eight rows, and their programs would not all be resident.
_EIGHT_ROWS_FIT = triton.__version__.startswith("3.6.")


@dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up its work. A tile's rows are whole tokens, each with one group of the heads of a KV head."""

    num_heads: int
    num_kv_heads: int
    page_size: int
    block_m: int
    block_n: int
    block_s: int
    """Sequences that a program reads at once."""

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def group_size(self) -> int:
        return min(self.queries_per_kv, self.block_m)

    @property
    def groups_per_kv(self) -> int:
        return ceil_div(self.queries_per_kv, self.group_size)

    @property
    def num_groups(self) -> int:
        return self.num_kv_heads * self.groups_per_kv

    @property
    def tokens(self) -> int:
        return self.block_m // self.group_size


def decode_tiles(gpu: DeviceInfo, dtype: torch.dtype, queries_per_kv: int, width: int, stored: torch.dtype) -> Tiles:
    """Those of `cache_attention`, but that on Hopper more programs share an SM, to stream while one changes tiles."""
    tiles = attention_tiles(gpu, dtype, queries_per_kv, width, stored)
    if not gpu.is_hopper or tiles.block_m != 16 or dtype == torch.float32 or stored != dtype:
        return tiles
    if _EIGHT_ROWS_FIT and queries_per_kv <= 8 and width <= 128:
        return Tiles(8, 64, 4, 4, 4) if width <= 64 else Tiles(8, 64, 4, 3, 3)
    return replace(tiles, num_stages=4, programs_per_sm=4 if width <= 64 else tiles.programs_per_sm)


def prefill_tiles(gpu: DeviceInfo, dtype: torch.dtype, width: int, quantized: bool) -> Tiles:
    if dtype == torch.float32:
        return Tiles(32, 32, 4, 1) if width <= 64 else Tiles(16, 16, 4, 1)
    if width > 256:
        return Tiles(32, 32, 8, 2, 1) if gpu.is_hopper else Tiles(16, 16, 4, 2, 1)
    if not gpu.is_hopper:
        return Tiles(64, 64 if width <= 64 else 32, 4, 2, 1 if width > 128 else 2)
    if width > 128:
        return Tiles(128, 32 if quantized else 64, 8, 2, 1)
    if quantized:  # A block is decoded once for all the rows.
        return Tiles(128, 64, 8, 3, 1)
    # Programs share an SM, so that one's softmax runs beside another's products.
    return Tiles(64, 64, 4, 3, 2 if width > 64 else 3)


def sequences_at_once(tiles: Tiles) -> int:
    """Every warp searches the sequences, and four for each thread add microseconds. Eight warps spill with fewer."""
    return 128 if tiles.num_warps <= 4 else 1024


def combine_warps(sequences: int) -> int:
    """Few sequences have many splits each, and many have one or two."""
    return 4 if sequences <= 4 else 1
