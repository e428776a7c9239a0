"""The places in a model where a packed weight can stand in for a dense one. transformers is not imported for it."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from opweld.quantized_modules import PackedWeight, QuantizedLinear
from opweld.quantized_weight import QuantizedWeight

# The children that take the place of experts' parameters. Their names are part of saved checkpoints.
PACKED_NAMES = {"gate_up_proj": "packed_up", "up_proj": "packed_up", "down_proj": "packed_down"}

# transformers' own classes that compute a plain linear layer, and whether their weight is [inputs, outputs].
_LINEAR_CLASSES = {"Conv1D": True, "FalconLinear": False}
# Mamba and its kin multiply by this layer's weight without calling it.
_READ_BY_THEIR_MODELS = ("dt_proj",)


@dataclass(frozen=True)
class Slot:
    """A parameter of a linear layer or of a module of experts."""

    module: Any
    module_name: str
    parameter: str
    transposed: bool

    @property
    def is_experts(self) -> bool:
        return self.parameter in PACKED_NAMES

    @property
    def interleaved(self) -> bool:
        """Whether gate and up alternate in the dense weight. Packed, the gate's rows always come first."""
        return self.parameter == "gate_up_proj" and not self.module.is_concatenated

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.parameter}".lstrip(".")

    @property
    def dense(self) -> Tensor:
        """[..., outputs, inputs]."""
        weight = getattr(self.module, self.parameter)
        return weight.mT if self.transposed else weight

    @property
    def bias_name(self) -> str:
        return f"{self.parameter}_bias" if self.is_experts else "bias"

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, self.bias_name, None)

    def rows(self, device: torch.device) -> Tensor:
        """The dense weight's row for each of the packed weight's."""
        rows = torch.arange(self.dense.shape[-2], device=device)
        return rows.view(-1, 2).T.flatten() if self.interleaved else rows

    def fill(self, weight: QuantizedWeight, order: Tensor | None = None, packed_bias: Tensor | None = None) -> None:
        """Drop the dense weight. The module stays the same object, with its hooks.

        Experts' bias is put in the packed weight's order, unless `packed_bias` has it so.
        """
        module, bias = self.module, self.bias
        if not self.is_experts:
            module.__class__ = QuantizedLinear
            module.hold(weight, bias, order)
            return
        if bias is not None:
            values = bias.detach()[:, self.rows(bias.device)] if packed_bias is None else packed_bias
            bias = nn.Parameter(values, bias.requires_grad)
            delattr(module, self.bias_name)
        packed = PackedWeight(weight, bias, order).train(module.training)
        delattr(module, self.parameter)
        module.add_module(PACKED_NAMES[self.parameter], packed)
        # Its forward looks the implementation up here. The model's own setting is for dense experts, and may change.
        module.config = copy.deepcopy(module.config)
        module.config._experts_implementation = "opweld"


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """By the parameter's name. Tied weights have none, nor have the layers that a model wants in float32."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    dense = [*_READ_BY_THEIR_MODELS, *(pattern for name in lists for pattern in getattr(model, name, None) or ())]
    return {
        name: slot
        for name, slot in every_slot(model).items()
        if uses[id(getattr(slot.module, slot.parameter))] == 1 and not any(is_named(name, each) for each in dense)
    }


def every_slot(model: nn.Module) -> dict[str, Slot]:
    """With those that are better left dense."""
    return {slot.name: slot for name, module in model.named_modules() for slot in _slots_of(name, module)}


def is_named(name: str, pattern: str) -> bool:
    """Whether a glob matches some whole parts of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def note_packed_weights(model: nn.Module) -> None:
    """Tell the modules that would take a packed weight for a dense one."""
    module: Any
    for module in model.modules():
        if not any(isinstance(each, PackedWeight) for each in module.modules()):
            continue
        # These two have a path for inference that reads their layers' weights.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _slots_of(name: str, module: Any) -> Iterator[Slot]:
    kind = type(module)
    if "forward" in vars(module):
        return
    if kind is nn.Linear:  # a subclass may compute anything
        yield Slot(module, name, "weight", transposed=False)
    elif kind.__module__.startswith("transformers") and kind.__name__ in _LINEAR_CLASSES:
        yield Slot(module, name, "weight", _LINEAR_CLASSES[kind.__name__])
    elif hasattr(module, "is_concatenated"):  # transformers' `use_experts_implementation` sets it
        for parameter in PACKED_NAMES:
            if isinstance(getattr(module, parameter, None), nn.Parameter):
                yield Slot(module, name, parameter, module.is_transposed)
