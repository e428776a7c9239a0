"""How large the cache is made."""

import bisect
import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.engine.layout import Layout
from opweld.engine.sampler import BYTES_PER_LOGIT
from opweld.fake_impls.flash import MAX_LENGTH

# The host keeps a list of the free pages.
_MOST_PAGES = 1 << 17


@dataclass(frozen=True)
class Limits:
    max_tokens: int = 8192
    """In one step."""
    max_sequences: int = 512
    page_size: int = 64
    cache_tokens: int | None = None
    """The cache has room for no more than so many, if that is less than the memory allows."""
    memory_fraction: float = 0.9
    """Of the memory that is free."""
    shares_prefixes: bool = True
    records: bool = True
    """Whether steps are replayed from CUDA graphs."""


class Sizes(NamedTuple):
    pools: list[int]
    slots: int


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4  # Other programs need it too.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def plan(layout: Layout, limits: Limits, budget: int) -> Sizes:
    """Sequences' slots get at most half of the budget, and pages the rest."""
    slot_bytes = layout.state_bytes + layout.vocabulary * (BYTES_PER_LOGIT + layout.logits_dtype.itemsize)
    slots = max(min(limits.max_sequences, limits.max_tokens, _rounded_down(budget // 2 // slot_bytes)), 1)
    page_bytes, left = layout.page_bytes(limits.page_size), budget - (slots + 1) * slot_bytes

    def pools(pages: int) -> list[int]:
        return layout.pool_sizes(pages, limits.page_size, limits.max_tokens, slots)

    def cost(pages: int) -> int:
        return sum(size * each for size, each in zip(pools(pages), page_bytes, strict=True))

    most = min(_MOST_PAGES, MAX_LENGTH // limits.page_size // (len(layout.groups) + 1))
    fitting = _rounded_down(bisect.bisect(range(1, most + 1), left, key=cost))
    if not fitting:
        raise MemoryError(
            f"opweld: {max(budget, 0) / 2**20:,.0f} MiB are left on {layout.device} for the KV cache, which is too"
            " little for one page. Free some memory, or lower max_batch_tokens"
        )
    wanted = fitting if limits.cache_tokens is None else ceil_div(limits.cache_tokens, limits.page_size)
    return Sizes(pools(min(fitting, wanted)), slots)


def _rounded_down(count: int) -> int:
    """To five bits. CUDA graphs are recorded for one size, which a little more free memory should not change."""
    shift = max(count.bit_length() - 5, 0)
    return max(count, 0) >> shift << shift
