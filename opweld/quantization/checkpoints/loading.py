"""Puts a model together. transformers loads all that is dense, with stand-ins where the packed weights go."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor

from opweld.fake_impls.checks import FLOATS
from opweld.quantization.checkpoints import cache_scales
from opweld.quantization.checkpoints.activations import scale_activations, take_activation_scales
from opweld.quantization.checkpoints.files import Files
from opweld.quantization.checkpoints.inputs import Inputs
from opweld.quantization.checkpoints.matrix import Packed
from opweld.quantization.checkpoints.outline import Outline
from opweld.quantization.checkpoints.refusals import listed, malformed, naming
from opweld.quantization.checkpoints.repacking import Repacker
from opweld.quantization.checkpoints.saved import is_saved, take_saved
from opweld.quantization.checkpoints.schemes import find_settings, reader_for
from opweld.quantization.checkpoints.settings import Settings
from opweld.quantization.weight_slots import every_slot, note_packed_weights
from opweld.quantized_modules import share_orders


def load(
    files: Files,
    device: torch.device,
    dtype: torch.dtype | None,
    attention: str | None,
    ignore_keys: Collection[str],
    rounds_inputs: bool,
) -> Any:
    config = files.config()
    settings = find_settings(files, config)
    if settings is None:
        raise ValueError("it is not quantised; load it with transformers, and round it with opweld.quantize")
    read = None if is_saved(Settings(settings, ignore_keys)) else reader_for(settings, ignore_keys)
    for holder in (config, config.get_text_config(decoder=True)):  # or transformers would call the format's library
        for key in ("quantization_config", "compression_config"):
            vars(holder).pop(key, None)

    dtype = dtype or config.dtype or torch.bfloat16
    if dtype not in FLOATS:
        raise malformed("dtype", dtype, "one of " + ", ".join(map(str, FLOATS)))

    outline = Outline(_model_class(config), config)
    tensors = files.tensors(Settings(settings).get("model_file_base_name", str))
    activation_scales = take_activation_scales(tensors, outline)
    if not rounds_inputs:
        vars(config.get_text_config(decoder=True)).pop(cache_scales.ATTRIBUTE, None)
    elif calibrated := cache_scales.read_cache_scales(tensors, settings, outline):
        setattr(config.get_text_config(decoder=True), cache_scales.ATTRIBUTE, calibrated)
    if read:
        packed = Repacker(tensors, read, outline, device, Inputs(tensors, outline, rounds_inputs)).run()
    else:  # Whoever quantised a part of a model may have packed a layer that the whole would have kept dense.
        packed = take_saved(tensors, every_slot(outline.model), device, outline.renamed, rounds_inputs)
    _check_dense(tensors, packed, outline)
    model = _load_dense(files, config, tensors | _stand_ins(packed, outline, dtype), outline, dtype, attention)

    slots = every_slot(model)
    for key, (weight, order, bias) in packed.items():
        slot = slots[key]
        if slot.bias is not None:
            slot.bias.data = slot.bias.to(device)
        with naming(key):
            slot.fill(weight, order, None if bias is None else bias.to(slot.bias))
    scale_activations(model, activation_scales, dtype)
    share_orders(model)
    note_packed_weights(model)
    _check_finite(model.to(device))
    return model.eval()


def _model_class(config: Any) -> Any:
    """The class that was saved, so that no head is dropped or drawn at random."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]


def _check_dense(tensors: dict[str, Tensor], packed: dict[str, Packed], outline: Outline) -> None:
    """transformers would cast stray codes to floats, and choose silently between two tensors for one place."""
    for key, tensor in tensors.items():
        if target := outline.target(key):
            if target.key in packed:
                raise ValueError(f"{key} is unexpected beside the quantised weights of {target.key}")
            are_codes = tensor.itemsize == 1 or not tensor.is_floating_point()
            if are_codes and outline.tensors[target.key].is_floating_point():
                raise ValueError(f"{key} is {tensor.dtype}, but comes with nothing that says how to decode it")


def _check_finite(model: Any) -> None:
    """As loaded, since a cast to float16 may overflow."""
    bounds = {name for name, _ in model.named_buffers() if name.endswith(("_min", "_max"))}  # Gemma 4's, for no clamp
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.numel():
            extremes = torch.stack(tensor.aminmax())  # they are NaN if any value is, and need no temporary
            if (extremes.isnan() if name in bounds else ~extremes.isfinite()).any():
                raise ValueError(f"{name} is infinite or NaN in places as {tensor.dtype}, but must be finite")


def _stand_ins(packed: dict[str, Packed], outline: Outline, dtype: torch.dtype) -> dict[str, Tensor]:
    """Each weight is one zero with strides of 0, so the dense model takes no memory for it."""
    stand_ins = {key: torch.zeros((), dtype=dtype).expand(outline.tensors[key].shape) for key in packed}
    for key, (_, _, bias) in packed.items():
        if bias is not None:
            stand_ins[f"{key}_bias"] = torch.zeros(bias.shape, dtype=dtype)
    return stand_ins


def _load_dense(
    files: Files, config: Any, tensors: dict[str, Tensor], outline: Outline, dtype: torch.dtype, attention: str | None
) -> Any:
    generation = files.json("generation_config.json")
    model, report = type(outline.model).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation=attention,
        generation_config=generation and transformers.GenerationConfig.from_dict(generation),
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for key, came, needed in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} is of shape {list(came)}, but must be of shape {list(needed)}")
    faults = [f"{listed(keys)} {fault}" for fault in ("unexpected", "missing") if (keys := report[f"{fault}_keys"])]
    if faults:
        raise ValueError("; ".join(faults))
    model.name_or_path = model.config.name_or_path = files.name
    return model
