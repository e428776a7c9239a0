"""The choice between the two forms of the prefix, and the tiles of the expanded one."""

import torch

from opweld.custom_ops.attention.kv_cache.config import Tiles
from opweld.custom_ops.attention.sparse.plan import MAX_TOKENS
from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# Measured on an H200 at 128 heads. The times of both forms grow with the heads and with the prefix.
LEAST_EXPANDED_BATCH = 23
# Keys times heads, which at DeepSeek-V3's sizes take 320 MiB.
MOST_EXPANDED = 1 << 19


def prefers_latent(batch: int) -> bool:
    return batch < LEAST_EXPANDED_BATCH


def heads_at_once(heads: int, keys: int) -> int:
    """That are expanded. Short of all it is a power of two, since kernels are compiled for their number."""
    return min(heads, power_of_two_above(MOST_EXPANDED // keys + 1, least=2) // 2)


def rows_of_launches(tokens: int, sequences: int) -> list[slice]:
    """Only few rows can have their keys split. Beside prompts, those that decode come first, and so launch apart."""
    cut = ceil_div(sequences, 16) * 16  # What follows stays aligned.
    return [slice(cut), slice(cut, None)] if 0 < cut <= MAX_TOKENS < tokens else [slice(None)]


def key_widths(head_size: int) -> tuple[int, int]:
    """Two powers of two that cover a key between them: 128 and 64 for 192."""
    front = power_of_two_above(head_size, least=32) // 2
    return front, power_of_two_above(head_size - front, least=16)


def prefix_tiles(gpu: DeviceInfo, dtype: torch.dtype, batch: int, head_size: int, value_size: int) -> Tiles:
    """A tile's rows are sequences."""
    if dtype == torch.float32:
        return Tiles(16, 16, 4, 1)
    if head_size > 192 or value_size > 128:
        return Tiles(64, 32, 4, 2, 1)
    if not gpu.is_hopper:
        return Tiles(64, 32, 4, 2)
    return Tiles(64, 64, 4, 4, 1) if batch <= 64 else Tiles(128, 64, 8, 4, 1)
