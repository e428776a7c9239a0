"""The checkpoints that `save_pretrained` writes for a model with packed weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.checkpoints.matrix import Stored
from opweld.checkpoints.outline import Outline, Packed
from opweld.checkpoints.refusals import naming
from opweld.fake_impls.checks import FLOATS, INDICES
from opweld.fake_impls.weight_layout import parse_layout
from opweld.quantized_modules import Header
from opweld.quantized_weight import QuantizedWeight
from opweld.weight_slots import PACKED_NAMES, SAVED_CONFIG, Slot


def is_saved(settings: Mapping[str, Any]) -> bool:
    if settings.get("load_with") != SAVED_CONFIG["load_with"]:
        return False
    if settings.get("version") != SAVED_CONFIG["version"]:
        version = settings.get("version")
        raise ValueError(f"it is of version {version!r}, and this release reads version {SAVED_CONFIG['version']}")
    return True


def take_saved(tensors: dict[str, Tensor], outline: Outline, device: torch.device) -> dict[str, Packed]:
    """Takes the packed weights out of `tensors`."""
    packed = {}
    for name in [key.removesuffix(".header") for key in tensors if key.endswith(".header")]:
        slot = _slot_of(name, outline)
        *experts, outputs, inputs = slot.dense.shape
        with naming(name):
            header = Header.decode(tensors.pop(f"{name}.header"))
        if (header.outputs, header.inputs) != (outputs, inputs):
            shapes = f"{[header.outputs, header.inputs]}, but the model's layer is {[outputs, inputs]}"
            raise ValueError(f"{name} was packed from a matrix of shape {shapes}")
        # A linear layer's bias has the name that it has in the dense model.
        wanted = ["weight"] + ["order"] * header.reordered + ["bias"] * (slot.is_experts and slot.bias is not None)
        parts = {part: tensors.pop(f"{name}.{part}") for part in wanted if f"{name}.{part}" in tensors}
        stored = Stored(name, parts, outputs, inputs, device)
        data = stored.take("weight", (torch.uint8,), (*experts, *parse_layout(header.layout).shape(outputs, inputs)))
        packed[slot.name] = Packed(
            QuantizedWeight(data, header.layout, outputs, inputs),
            stored.take("order", INDICES, (*experts, inputs)) if "order" in wanted else None,
            stored.take("bias", FLOATS, (*experts, outputs)) if "bias" in wanted else None,
        )
    return packed


def _slot_of(name: str, outline: Outline) -> Slot:
    module, _, child = name.rpartition(".")
    for key in [f"{module}.{dense}" for dense, packed in PACKED_NAMES.items() if packed == child] or [f"{name}.weight"]:
        if key in outline.slots:
            return outline.slots[key]
        # A later release of transformers may have renamed the module.
        if (target := outline.target(key)) and not target.operations and target.key in outline.slots:
            return outline.slots[target.key]
    raise ValueError(f"{name} is unexpected: the model has no such layer")
