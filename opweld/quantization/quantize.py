"""`opweld.quantize`: round the weights of a dense model."""

from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import nn

from opweld.custom_ops.gemm.quantized.rounding import WIDE, check_activations, check_format
from opweld.quantization.adapters import check_adapters, is_adapter
from opweld.quantization.weight_slots import Slot, find_slots, is_named, note_packed_weights
from opweld.quantized_weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model, format: str, skip: str | Collection[str] = (), head: bool = False, activations: str = WIDE
) -> Model:
    """Round a model's linear layers and experts to the nearest values of a format, in place. Returns the model.

    There is no calibration. Every weight is rounded before any is replaced. So an error leaves the model as it was, and
    for a moment the packed weights need room beside the dense ones. To mix formats, call it again for what was skipped.

    Args:
        model: Any module. Its `nn.Linear`s, GPT-2's `Conv1D`s and transformers' experts are quantised. Embeddings, tied
            weights, routers and adapters stay dense.
        format: "int4" or "int8", either with "-groupN", "fp8", "fp8-block128", "nvfp4" or "mxfp4".
        skip: Further modules to leave dense, as globs for whole parts of a name: "down_proj", "layers.0" or
            "layers.*.mlp".
        head: Quantises the output layer too, which must not be tied to the embedding.
        activations: "fp8" with either FP8 format, or "int8" with "int8", also rounds each layer's input, and multiplies
            on the 8-bit tensor cores. Calls of up to 32 rows keep their inputs as they are, which is faster.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.quantize: model is a {type(model).__name__}, but must be a torch.nn.Module")
    check_format(format)
    check_activations(format, activations)
    slots = _chosen_slots(model, [skip] if isinstance(skip, str) else skip, head)
    # All are rounded before any is replaced, so that an error leaves the model as it was.
    weights = [_rounded(slot, format, activations) for slot in slots]
    for slot, weight in zip(slots, weights, strict=True):
        slot.fill(weight)
    note_packed_weights(model)
    return model


def _chosen_slots(model: Any, skip: Collection[str], head: bool) -> list[Slot]:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern in skip:
        if not any(is_named(name, pattern) for name in names):
            raise ValueError(f"opweld.quantize: skip has {pattern!r}, which names nothing in the model")
    slots = [slot for slot in find_slots(model).values() if not is_adapter(model, slot.module_name)]
    output_layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    in_head = set(output_layer.modules()) if isinstance(output_layer, nn.Module) else set()  # an adapter may wrap it
    heads = [slot for slot in slots if slot.module in in_head or is_named(slot.module_name, "lm_head")]
    if head and not heads:
        raise ValueError("opweld.quantize: head is True, but the model has no output layer with a weight of its own")
    chosen = [
        slot
        for slot in slots
        if (head or slot not in heads)
        and not _is_router(model, slot.module_name)
        and not any(is_named(slot.name, pattern) for pattern in skip)
    ]
    if not chosen:
        raise ValueError(f"opweld.quantize: {type(model).__name__} has no dense linear layer left to quantise")
    for slot in chosen:
        check_adapters(model, slot.module_name)
    return chosen


def _is_router(model: nn.Module, name: str) -> bool:
    """A rounding error there changes which experts a token gets, and the layer is too small to be worth it."""
    parts = name.split(".")
    return any(
        "router" in part or (part.endswith("gate") and hasattr(model.get_submodule(".".join(parts[:depth])), "experts"))
        for depth, part in enumerate(parts)
    )


@torch.no_grad()
def _rounded(slot: Slot, format: str, activations: str) -> QuantizedWeight:
    dense = slot.dense
    if dense.is_meta:
        raise ValueError(f"opweld.quantize: {slot.name} is on the meta device, so it has no values to round")
    try:
        return QuantizedWeight.quantize(
            dense[..., slot.rows(dense.device), :] if slot.interleaved else dense, format, activations
        )
    except (ValueError, TypeError) as error:
        raise type(error)(f"opweld.quantize: {slot.name}: {str(error).partition(': ')[2]}") from error
