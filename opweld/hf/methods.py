"""Replacing a method of one model."""

import functools
from collections.abc import Callable
from typing import Any


def replace_method(model: Any, name: str, stand_in: Callable[..., Any], original: Callable[..., Any]) -> None:
    method: Any = functools.partial(stand_in)
    method.__wrapped__ = original  # transformers reads the signatures
    setattr(model, name, method)
