"""Each sequence's pages, in every group of layers, and the prefixes that sequences share."""

import hashlib
from array import array
from collections.abc import Container, Iterable
from typing import NamedTuple

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.engine.pages import PagePool
from opweld.engine.request import Request


class Group(NamedTuple):
    """Layers that keep a sequence on the same pages."""

    pool: int
    window: int | None
    """The tokens that a query sees, its own among them."""

    def first_page(self, position: int, page_size: int) -> int:
        """The first that a query at this position reads."""
        return 0 if self.window is None else max(position - self.window + 1, 0) // page_size

    def most_pages(self, length: int, chunk: int, page_size: int) -> int:
        """Held at one time by a sequence that grows to this length, in chunks of at most `chunk` tokens."""
        every = ceil_div(length, page_size)
        return every if self.window is None else min(every, ceil_div(self.window + chunk - 2, page_size) + 1)


class Sequence:
    """A request's place in the cache."""

    def __init__(self, request: Request, groups: int) -> None:
        self.request = request
        self.computed = 0
        """Its tokens that are in the cache, once the steps that have been scheduled have run."""
        self.pending = 0
        """Its tokens that have been asked for, and which the host has not read yet."""
        self.row = self.slot = -1
        self.pages = [array("i") for _ in range(groups)]
        self.first_pages = [0] * groups
        """How many pages have left each group's window."""
        self.room = 0
        """The length up to which it has pages."""
        self.published: int | None = None
        """How many of its pages others can find. None if they must find none."""
        self.keys: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.request.tokens) + self.pending


class PageTables:
    def __init__(self, groups: Iterable[Group], pool_sizes: Iterable[int], page_size: int) -> None:
        self.groups, self.page_size = list(groups), page_size
        self.pools = [PagePool(size) for size in pool_sizes]
        self._groups_in = [sum(group.pool == pool for group in self.groups) for pool in range(len(self.pools))]
        self._sliding = [(index, group) for index, group in enumerate(self.groups) if group.window is not None]

    def fits_alone(self, length: int) -> bool:
        """Whether the empty cache can take a sequence to this length, a token at a time if need be."""
        needs = [0] * len(self.pools)
        for group in self.groups:
            needs[group.pool] += group.most_pages(length, 1, self.page_size)
        return all(need <= pool.size for need, pool in zip(needs, self.pools, strict=True))

    def key(self, sequence: Sequence, pages: int) -> bytes:
        """Names the sequence's first pages. A collision would give one request another's text, so it is a digest."""
        keys, tokens, size = sequence.keys, sequence.request.tokens, self.page_size
        for page in range(len(keys), pages):
            content = tokens[page * size : (page + 1) * size].tobytes()
            keys.append(hashlib.blake2b(keys[-1] + content if keys else content, digest_size=16).digest())
        return keys[pages - 1]

    def shareable_pages(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits."""
        return (len(sequence.request.tokens) - 1) // self.page_size

    def longest_prefix(self, sequence: Sequence, ends: Container[bytes] | None = None) -> int:
        """In pages. A window needs only the last of them. `ends` has the keys at which a prefix may end."""
        longest, gaps = 0, [0] * len(self.groups)
        for pages in range(1, self.shareable_pages(sequence) + 1):
            key, is_whole = self.key(sequence, pages), True
            for index, group in enumerate(self.groups):
                if self.pools[group.pool].find((index, key)) is None:
                    if group.window is None:
                        return longest
                    gaps[index] = pages
                is_whole &= gaps[index] <= group.first_page(pages * self.page_size, self.page_size)
            if is_whole and (ends is None or key in ends):
                longest = pages
        return longest

    def has_room(self, sequence: Sequence, prefix: int, chunk: int, spare: int) -> bool:
        """For all its tokens so far, after a prefix of so many pages, and for `spare` more pages in each group."""
        needs, rest = [0] * len(self.pools), sequence.length - prefix * self.page_size
        for group, pages in zip(self.groups, self._prefix_pages(sequence, prefix), strict=True):
            revived = sum(map(self.pools[group.pool].is_free, pages))
            needs[group.pool] += revived + group.most_pages(rest, chunk, self.page_size) + spare
        return all(need <= pool.free for need, pool in zip(needs, self.pools, strict=True))

    def start(self, sequence: Sequence, prefix: int) -> None:
        sequence.computed = sequence.room = prefix * self.page_size
        for index, pages in enumerate(self._prefix_pages(sequence, prefix)):
            sequence.pages[index], sequence.first_pages[index] = array("i", pages), prefix - len(pages)
            for page in pages:
                self.pools[self.groups[index].pool].share(page)

    def extend(self, sequence: Sequence, count: int) -> int:
        """Finds room for as many as it can of the next `count` tokens, and returns their number."""
        for index, group in self._sliding:
            if (passed := group.first_page(sequence.computed, self.page_size) - sequence.first_pages[index]) > 0:
                self._release(group, sequence.pages[index][:passed])
                del sequence.pages[index][:passed]
                sequence.first_pages[index] += passed
        if (missing := sequence.computed + count - sequence.room) <= 0:
            return count
        limits = (pool.free // groups for pool, groups in zip(self.pools, self._groups_in, strict=True))
        new = min([ceil_div(missing, self.page_size), *limits])
        for group, pages in zip(self.groups, sequence.pages, strict=True):
            pages.extend([self.pools[group.pool].allocate() for _ in range(new)])
        sequence.room += new * self.page_size
        return min(count, sequence.room - sequence.computed)

    def publish(self, sequence: Sequence) -> None:
        """A page can be shared from the step that fills it, since each layer writes all its keys before it reads."""
        full = min(sequence.computed, len(sequence.request.tokens)) // self.page_size
        if sequence.published is None or sequence.published == full:
            return
        for index, (group, first) in enumerate(zip(self.groups, sequence.first_pages, strict=True)):
            for page in range(max(sequence.published, first), full):
                self.pools[group.pool].publish(
                    sequence.pages[index][page - first], (index, self.key(sequence, page + 1))
                )
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for group, pages in zip(self.groups, sequence.pages, strict=True):
            self._release(group, reversed(pages))  # The end of a prefix is of no use without its start.
            del pages[:]
        sequence.computed, sequence.room, sequence.published = 0, 0, None

    def _release(self, group: Group, pages: Iterable[int]) -> None:
        for page in pages:
            self.pools[group.pool].release(page)

    def _prefix_pages(self, sequence: Sequence, prefix: int) -> list[list[int]]:
        found = []
        for index, group in enumerate(self.groups):
            keys = sequence.keys[group.first_page(prefix * self.page_size, self.page_size) : prefix]
            pages = (self.pools[group.pool].find((index, key)) for key in keys)
            found.append([page for page in pages if page is not None])
        return found
