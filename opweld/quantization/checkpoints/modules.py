"""Saved weights go into a module of any library: one that the user built, or one that diffusers' config describes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opweld.quantization.checkpoints.files import Files
from opweld.quantization.checkpoints.refusals import listed, unsupported
from opweld.quantization.checkpoints.saved import take_saved
from opweld.quantization.weight_slots import every_slot, note_packed_weights
from opweld.quantized_modules import share_orders


def load_module(
    files: Files, model: nn.Module | None, device: torch.device, dtype: torch.dtype | None, rounds_inputs: bool
) -> nn.Module:
    if (path := Path(files.name)).is_file():
        tensors = Files(str(path.parent)).read(path.name)
    elif config := files.diffusers_config():
        tensors = replace(files, stem="diffusion_pytorch_model").tensors()
        model = _diffusers_outline(config) if model is None else model
    else:
        tensors = files.tensors()
    assert model is not None
    return _fill(model, tensors, device, dtype, rounds_inputs)


def _diffusers_outline(config: dict[str, Any]) -> nn.Module:
    """Its parameters take no memory. Its buffers do, since not all are saved."""
    import diffusers

    if not hasattr(diffusers, config["_class_name"]):
        raise unsupported("_class_name", config["_class_name"])

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        return getattr(diffusers, config["_class_name"]).from_config(config).eval()


@torch.no_grad()
def _fill(
    model: nn.Module, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype | None, rounds_inputs: bool
) -> nn.Module:
    """All is read and checked before the model changes."""
    slots = every_slot(model)
    packed = take_saved(tensors, slots, device, rounds_inputs=rounds_inputs)
    if not packed:
        raise ValueError("it has no packed weight; load it as a dense model, and round it with opweld.quantize")
    replaced = {*packed, *(f"{key}_bias" for key, each in packed.items() if each.bias is not None)}
    values = _dense_values(model, tensors, replaced, device, dtype)
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if id(old) in values:
                setattr(module, name, values[id(old)][1])
    for key, (weight, order, bias) in packed.items():
        slots[key].fill(weight, order, None if bias is None else bias.to(dtype or bias.dtype))
    share_orders(model)
    note_packed_weights(model)
    return model.to(device)


def _dense_values(
    model: nn.Module, tensors: dict[str, Tensor], replaced: set[str], device: torch.device, dtype: torch.dtype | None
) -> dict[int, tuple[Tensor, Tensor]]:
    """Each tensor and its successor, by identity: tied weights stay tied, and need be saved under only one name."""
    own = {key: tensor for key, tensor in model.state_dict(keep_vars=True).items() if key not in replaced}
    if unexpected := tensors.keys() - own.keys():
        raise ValueError(f"{listed(unexpected)} unexpected")
    values = {}
    for key, saved in tensors.items():
        old = own[key]
        if saved.shape != old.shape or saved.is_floating_point() != old.is_floating_point():
            raise ValueError(f"{key} is {saved.dtype} {list(saved.shape)}, but must be {old.dtype} {list(old.shape)}")
        new = saved.to(device, dtype if saved.is_floating_point() else None, copy=True)
        if isinstance(old, nn.Parameter) and not new.isfinite().all():
            raise ValueError(f"{key} is infinite or NaN in places as {new.dtype}, but must be finite")
        values[id(old)] = old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    if missing := [key for key, old in own.items() if id(old) not in values]:
        raise ValueError(f"{listed(missing)} missing")
    if empty := [name for name, old in model.named_buffers() if old.is_meta and id(old) not in values]:
        raise ValueError(f"{listed(empty)} on the meta device, and not among what a model saves")
    return values
