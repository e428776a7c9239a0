"""Which of a step's latents are worth expanding into keys and values: those that enough queries read.

These are the keys of a prompt's chunk, and a prefix that most of the step's sequences share. The choice changes only
the time and the rounding. Each has a CUDA graph of its own, so there are few.
"""

import bisect
from array import array
from collections import Counter
from collections.abc import Sequence

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.engine.scheduler import Chunk

LEAST_PREFIX = 2048
"""In tokens. A shorter one would not earn back the launches."""
_MOST_KEYS = 1 << 19
# In pages, to four bits.
_PREFIX_SIZES = [*range(1, 8), *(size << shift for shift in range(14) for size in range(8, 16))]


def least_readers(heads: int) -> int:
    """Expanding a key takes a time in proportion to the heads, and reading it as a latent to their tiles of 64."""
    return 3 * min(max(heads, 16), 64)


def room_for_prompts(chunks: Sequence[Chunk], tokens: int, least: int) -> int:
    """For a bucket of so many `tokens`. The smallest room also holds the start of a prompt that a step has cut."""
    if tokens < least:
        return 0
    smallest, needed = tokens + tokens // 4, sum(chunk.end for chunk in chunks if chunk.end - chunk.start >= least)
    return smallest * power_of_two_above(ceil_div(min(needed, _MOST_KEYS), smallest))


def shared_prefix(chunks: Sequence[Chunk], group: int, page_size: int, least: int) -> "array[int]":
    """The pages of the longest that `least` decoding sequences start with, and half of all. They have no window."""
    needed, fewest_pages = max(least, len(chunks) // 2), ceil_div(LEAST_PREFIX, page_size)
    decoding = [chunk for chunk in chunks if chunk.end - chunk.start == 1] if len(chunks) >= needed else []

    def holder(size: int) -> "array[int] | None":
        """A page is shared only along with all those before it."""
        tables = [chunk.sequence.pages[group] for chunk in decoding if chunk.start >= size * page_size]
        page, count = Counter(table[size - 1] for table in tables).most_common(1)[0] if tables else (0, 0)
        return next(table for table in tables if table[size - 1] == page) if count >= needed else None

    first = bisect.bisect_left(_PREFIX_SIZES, fewest_pages)
    if not holder(_PREFIX_SIZES[first]):
        return array("i")
    size = _PREFIX_SIZES[bisect.bisect(_PREFIX_SIZES, False, first + 1, key=lambda size: not holder(size)) - 1]
    return (holder(size) or array("i"))[:size]
