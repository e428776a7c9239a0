"""`opweld.dequantize`: give a quantised model dense weights again."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opweld.fake_impls.checks import Checks
from opweld.quantization.adapters import has_adapters
from opweld.quantization.weight_slots import PACKED_NAMES, Slot
from opweld.quantized_modules import PackedWeight, QuantizedLinear, ScaledActivation

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def dequantize(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Replace each packed weight with the values that it stands for, in place. Returns the model.

    The result is an ordinary dense model, which can be trained, merged with its adapters, or saved for any library.
    Every weight is decoded before any is replaced, so an error leaves the model as it was.

    Args:
        model: Any module with packed weights, as `quantize` and `load_quantized` make them.
        dtype: Of the new weights; by default that of the model's first dense parameter, or else float32. They need a
            gradient, unless the model has adapters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.dequantize: model is a {type(model).__name__}, but must be a torch.nn.Module")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, PackedWeight)}
    if not layers:
        raise ValueError(f"opweld.dequantize: {type(model).__name__} has no packed weight")
    Checks("dequantize", torch.device("cpu")).dtype("dtype", dtype)
    dtype = dtype or next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    scaled = {name: module for name, module in model.named_modules() if isinstance(module, ScaledActivation)}
    divisors = {_layer_after(name, layers): module.scales for name, module in scaled.items()}
    weights = {
        name: (layer.dequantize() / divisors[name]).to(dtype) if name in divisors else layer.dequantize(dtype)
        for name, layer in layers.items()
    }
    trains = not has_adapters(model)
    for name, layer in layers.items():
        if isinstance(layer, QuantizedLinear):
            _restore_linear(layer, weights.pop(name), trains)
        else:
            _restore_experts(model, name, weights.pop(name), trains)
    for name, module in scaled.items():
        model.set_submodule(name, module.act)
    return model


def _layer_after(activation: str, layers: dict[str, PackedWeight]) -> str:
    """AWQ's divisors go into that layer, since no dense checkpoint has a place for them."""
    return [name for name in layers if name.startswith(activation.rpartition(".")[0] + ".")][-1]


def _restore_linear(layer: Any, weight: Tensor, trains: bool) -> None:
    del layer.layout, layer.input_order
    layer.__class__ = nn.Linear
    if "nf" in vars(layer):  # GPT-2's, whose checkpoints have the weight transposed
        from transformers.pytorch_utils import Conv1D

        layer.__class__, weight = Conv1D, weight.T.contiguous()
    layer.weight = nn.Parameter(weight, trains)


def _restore_experts(model: nn.Module, name: str, weight: Tensor, trains: bool) -> None:
    owner, _, child = name.rpartition(".")
    module: Any = model.get_submodule(owner)
    parameter = "down_proj" if child == PACKED_NAMES["down_proj"] else "gate_up_proj" if module.has_gate else "up_proj"
    slot, bias = Slot(module, owner, parameter, module.is_transposed), getattr(module, child).bias
    delattr(module, child)
    setattr(module, parameter, nn.Parameter(weight.mT if slot.transposed else weight, trains))
    rows = slot.rows(weight.device).argsort()
    ordered = weight[:, rows] if slot.interleaved else weight
    getattr(module, parameter).data = (ordered.mT if slot.transposed else ordered).contiguous()
    if bias is not None:
        setattr(module, slot.bias_name, nn.Parameter(bias[:, rows], bias.requires_grad))
    # Packing gave the module a config of its own, which the model's `set_experts_implementation` would not reach.
    while owner:
        owner = owner.rpartition(".")[0]
        if type(config := getattr(model.get_submodule(owner), "config", None)) is type(module.config):
            module.config = config
            return
