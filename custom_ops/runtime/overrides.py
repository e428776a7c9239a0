"""Replacing another library's function for the length of a block, in a way that no other thread can see."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_installing = threading.Lock()


@contextmanager
def overridden(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In this block and thread, a function of a class or a module is `replacement(original, *args, **kwargs)`.

    What stays in the function's place passes all other calls on. To put the function back at the block's end would
    take it from under another thread's block.
    """
    with _installing:
        current = getattr(getattr(owner, name), "opweld_replacement", None) or _install(owner, name)
    token = current.set(replacement)
    try:
        yield
    finally:
        current.reset(token)


def _install(owner: object, name: str) -> ContextVar[Any]:
    original = getattr(owner, name)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    current: ContextVar[Any] = ContextVar(name, default=None)

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        replacement = current.get()
        return replacement(original, *args, **kwargs) if replacement else original(*args, **kwargs)

    choose.opweld_replacement = current  # type: ignore[attr-defined]
    setattr(owner, name, staticmethod(choose) if is_static else choose)
    return current
