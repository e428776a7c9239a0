"""Replacing a method of one model, and putting it back."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Method = Callable[..., Any]


def replace_method(model: Any, name: str, stand_in: Method) -> Method | None:
    """Returns what the model had of its own by that name, which is None for a method of its class."""
    method: Any = functools.partial(stand_in)
    method.__wrapped__ = getattr(model, name, None)  # transformers reads the signatures
    replaced, vars(model)[name] = vars(model).get(name), method
    return replaced


def original(model: Any, name: str, replaced: Method | None) -> Method:
    """The class is asked at each call, since a library may patch it later."""
    return functools.partial(getattr(type(model), name), model) if replaced is None else replaced


def stands_in(model: Any, name: str, stand_in: object) -> bool:
    """`stand_in` is what `replace_method` was given, or the object of a bound method."""
    own = vars(model).get(name)
    return getattr(own, "func", None) == stand_in or getattr(own, "__self__", None) is stand_in


def restore_method(model: Any, name: str, stand_in: object, replaced: Method | None) -> None:
    """Someone else's wrapper around the stand-in stays, so the stand-in must pass its calls on from now on."""
    if stands_in(model, name, stand_in):
        del vars(model)[name]
        if replaced is not None:
            vars(model)[name] = replaced


@contextmanager
def method_wrapped(model: Any, name: str, wrapper: Method) -> Iterator[None]:
    """For this block, the method is `wrapper(method, *args, **kwargs)`."""
    method = getattr(model, name)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    replaced = replace_method(model, name, stand_in)
    try:
        yield
    finally:
        restore_method(model, name, stand_in, replaced)
