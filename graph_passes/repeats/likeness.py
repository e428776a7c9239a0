"""Describes a layer's whole state but for the values in its tensors, so that equal descriptions mean equal code."""

import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

INDEX = "layer_idx"
"""The one attribute in which equal layers may differ. What the trace does with it is checked apart."""

_BY_VALUE = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_LAYOUT_OF = (Tensor.size, Tensor.stride, Tensor.storage_offset)


class Likeness:
    """`parts` are the objects within the roots. Those of equal likenesses correspond, and are shared alike."""

    def __init__(self, *roots: object) -> None:
        self.parts: list[object] = []
        self._numbers: dict[int, int] = {}
        self.description = tuple(self._describe(root, is_root=True) for root in roots)

    def number_of(self, part: object) -> int | None:
        return self._numbers.get(id(part))

    def _describe(self, value: Any, is_root: bool = False) -> Hashable:
        kind = type(value)
        if kind in _BY_VALUE:
            return repr(value)
        if isinstance(value, tuple):
            return kind, *map(self._describe, value)
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self.parts)
        self.parts.append(value)
        if isinstance(value, dict):
            return kind, *((self._describe(key), self._describe(item)) for key, item in value.items())
        if kind in (list, set, frozenset):
            return kind, *map(self._describe, value)
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            layout = [read(value) for read in _LAYOUT_OF]
            return kind, *layout, value.dtype, value.device, value.requires_grad, self._describe(vars(value))
        if isinstance(value, nn.Module):
            self.parts.append(vars(value))
            own = vars(value).items()
            return kind, *((name, int if name == INDEX and type(x) is int else self._describe(x)) for name, x in own)
        if kind is functools.partial:
            return kind, self._describe((value.func, value.args, value.keywords))
        if kind is types.MethodType:
            return kind, self._describe((value.__func__, value.__self__))
        if hasattr(value, "__dict__") and not callable(value) and (is_root or _is_record(value)):
            return kind, self._describe(vars(value))
        return kind, id(value)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
