"""The dense model without its memory, and what a checkpoint's names mean in it."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from opweld.quantization.checkpoints.refusals import unsupported
from opweld.quantization.weight_slots import find_slots


class Target(NamedTuple):
    key: str
    operations: tuple[str, ...] = ()
    """What transformers would do to a dense tensor on its way there."""
    part: int = 0
    """Of those that it would join."""


class Outline:
    def __init__(self, model_class: Any, config: Any) -> None:
        self.model = _build(model_class, config)
        self.tensors: dict[str, Tensor] = self.model.state_dict()
        self.slots = find_slots(self.model)
        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def target(self, key: str) -> Target | None:
        """Where transformers would load a tensor of this name."""
        prefix = self.model.base_model_prefix
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.tensors)
        if renamed not in self.tensors:
            return Target(key) if key in self.tensors else None
        for converter in self._converters:
            if pattern in (sources := converter.source_patterns):
                operations = tuple(type(operation).__name__ for operation in converter.operations)
                return Target(renamed, operations, sources.index(pattern))
        return Target(renamed)

    def renamed(self, key: str) -> str:
        """A later release of transformers may have renamed a module."""
        target = self.target(key)
        return target.key if target and not target.operations else key


def _build(model_class: Any, config: Any) -> Any:
    try:
        with torch.device("meta"):
            return model_class(copy.deepcopy(config))
    except KeyError as error:  # transformers looks up such settings as `hidden_act` in its tables
        for key, value in vars(config.get_text_config(decoder=True)).items():
            if isinstance(value, str) and error.args == (value,):
                raise unsupported(key, value) from error
        raise
