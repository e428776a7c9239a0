"""Which pages are in use, and which prefixes the others still hold."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """Pages with reference counts. One that is free keeps its key, and can be found again, until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        self._blank = list(reversed(range(size)))
        self._unused: OrderedDict[int, None] = OrderedDict()
        """Free pages that have a key, the least recently used first."""
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._unused.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._unused.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def release(self, page: int) -> None:
        if others := self._users.pop(page) - 1:
            self._users[page] = others
        elif page in self._keys:
            self._unused[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: Hashable) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def find(self, key: Hashable) -> int | None:
        return self._pages.get(key)

    def is_free(self, page: int) -> bool:
        return page not in self._users

    def forget(self) -> None:
        self._blank += self._unused
        for table in (self._unused, self._pages, self._keys):
            table.clear()
