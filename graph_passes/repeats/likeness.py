"""Describes a layer's whole state but for the values in its tensors, so that equal descriptions mean equal code."""

import dataclasses
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from opweld.graph_passes.compat.torch_internals import storage_ids

INDEX = "layer_idx"
"""The one attribute in which equal layers may differ. What the trace does with it is checked apart."""

_BY_VALUE = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})


class Likeness:
    """`parts` are the objects within the roots. Those of equal likenesses correspond, and are shared alike."""

    def __init__(self, *roots: object) -> None:
        self.parts: list[object] = []
        self._numbers: dict[int, int] = {}
        self._memories: dict[frozenset[int], int] = {}
        self.description = tuple(self._describe(root, is_root=True) for root in roots)

    def number_of(self, part: object) -> int | None:
        return self._numbers.get(id(part))

    def _describe(self, value: Any, is_root: bool = False) -> object:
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
            # PEFT keeps each layer's name in a dictionary. A trace checks the strings that it has read.
            items = (str if type(item) is str else self._describe(item) for item in value.values())
            return kind, *map(self._describe, value), *items
        if kind in (list, set, frozenset):
            return kind, *map(self._describe, value)
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            layout = [value.shape, value.stride(), value.storage_offset()]
            layout.append(self._memories.setdefault(frozenset(storage_ids(value)), len(self._memories)))
            return kind, *layout, value.dtype, value.device, value.requires_grad, self._describe_attributes(value)
        if isinstance(value, nn.Module):
            return kind, self._describe_attributes(value)
        if kind is functools.partial:
            return kind, self._describe((value.func, value.args, *value.keywords.items()))
        if kind is types.MethodType:
            return kind, self._describe((value.__func__, value.__self__))
        if hasattr(value, "__dict__") and not callable(value) and (is_root or _is_record(value)):
            return kind, self._describe_attributes(value)
        return kind, id(value)

    def _describe_attributes(self, owner: object) -> object:
        self.parts.append(vars(owner))
        pairs = vars(owner).items()
        return tuple((name, int if name == INDEX and type(x) is int else self._describe(x)) for name, x in pairs)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
