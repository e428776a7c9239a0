"""AWQ's scaled activations.

AWQ scales a layer's input channels, and folds the inverse into the layer before. Where an activation with no gate lies
between the two, as in Falcon or StarCoder2, it has to divide that activation's output instead.
"""

import re
from typing import Any

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS
from opweld.quantization.checkpoints.matrix import Stored
from opweld.quantization.checkpoints.outline import Outline
from opweld.quantized_modules import ScaledActivation

_KEY = re.compile(r"(?P<name>(?P<mlp>.+)\.(?:act|gelu_impl))\.scales")


def take_activation_scales(tensors: dict[str, Tensor], outline: Outline) -> dict[str, Tensor]:
    """Takes them out of `tensors`, by the activation's name."""
    modules, taken = dict(outline.model.named_modules()), {}
    for found in [found for key in tensors if (found := _KEY.fullmatch(key)) and not outline.target(key)]:
        name, layers = (
            found["name"],
            [slot for key, slot in outline.slots.items() if key.startswith(found["mlp"] + ".")],
        )
        if name in modules and layers:
            outputs, inputs = layers[-1].dense.shape[-2:]
            stored = Stored(name, {"scales": tensors.pop(found[0])}, outputs, inputs, torch.device("cpu"))
            taken[name] = stored.take("scales", FLOATS, (inputs,))
    return taken


def scale_activations(model: Any, scales: dict[str, Tensor], dtype: torch.dtype) -> None:
    for name, stored in scales.items():
        divisors = stored.to(dtype, copy=True)
        if not divisors.all():
            raise ValueError(f"{name}.scales divides, but is 0 in places as {dtype}")
        model.set_submodule(name, ScaledActivation(model.get_submodule(name), divisors))
