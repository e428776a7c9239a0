"""The checkpoints that `save_pretrained` writes for a model with packed weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import is_finite
from opweld.custom_ops.gemm.quantized.row_packing import rounded_of, rows_are_finite
from opweld.fake_impls.checks import FLOATS, INDICES
from opweld.fake_impls.weight_layout import RowLayout, parse_layout
from opweld.quantization.checkpoints.matrix import Packed, Stored
from opweld.quantization.checkpoints.refusals import naming
from opweld.quantization.checkpoints.settings import Settings
from opweld.quantization.weight_slots import PACKED_NAMES, Slot
from opweld.quantized_modules import Header
from opweld.quantized_saving import SAVED_CONFIG
from opweld.quantized_weight import QuantizedWeight


def is_saved(settings: Settings) -> bool:
    if settings.get("load_with") != SAVED_CONFIG["load_with"]:
        return False
    if (version := settings.get("version")) != SAVED_CONFIG["version"]:
        raise ValueError(f"it is of version {version!r}, and this release reads version {SAVED_CONFIG['version']}")
    settings.finish()
    return True


def take_saved(
    tensors: dict[str, Tensor],
    slots: dict[str, Slot],
    device: torch.device,
    renamed: Callable[[str], str] = str,
    rounds_inputs: bool = True,
) -> dict[str, Packed]:
    """Takes the packed weights out of `tensors`."""
    packed = {}
    for name in [key.removesuffix(".header") for key in tensors if key.endswith(".header")]:
        slot = _slot_of(name, slots, renamed)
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
        layout = parse_layout(header.layout)
        data = stored.take("weight", (torch.uint8,), (*experts, *layout.shape(outputs, inputs)))
        if not (
            rows_are_finite(data, layout, outputs, inputs)
            if isinstance(layout, RowLayout)
            else is_finite(data, layout, inputs)
        ):
            raise ValueError(f"{name}.weight is infinite or NaN in places, but must be finite")
        weight = QuantizedWeight(data, header.layout, outputs, inputs)
        packed[slot.name] = Packed(
            weight if rounds_inputs else _with_wide_inputs(weight),
            stored.take("order", INDICES, (*experts, inputs)) if "order" in wanted else None,
            stored.take("bias", FLOATS, (*experts, outputs)) if "bias" in wanted else None,
        )
    return packed


def _with_wide_inputs(weight: QuantizedWeight) -> QuantizedWeight:
    layout = parse_layout(weight.layout)
    if not isinstance(layout, RowLayout):
        return weight
    if weight.data.dim() == 3:
        return QuantizedWeight.stack([_with_wide_inputs(replace(weight, data=matrix)) for matrix in weight.data])
    return QuantizedWeight.from_codes(*rounded_of(weight.data, layout, weight.outputs, weight.inputs))


def _slot_of(name: str, slots: dict[str, Slot], renamed: Callable[[str], str]) -> Slot:
    module, _, child = name.rpartition(".")
    for key in [f"{module}.{dense}" for dense, packed in PACKED_NAMES.items() if packed == child] or [f"{name}.weight"]:
        if slot := slots.get(key.lstrip(".")) or slots.get(renamed(key)):
            return slot
    raise ValueError(f"{name} is unexpected: the model has no such layer")
