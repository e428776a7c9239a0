"""What `quantize` must know of a model that already has adapters. peft is not imported for it."""

from collections.abc import Iterator
from typing import Any

from torch import nn

# peft's wrappers that only call the layer which they adapt. The others read its weight, or its weight's shape.
_CALLERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.adalora.layer.SVDLinear", "peft.tuners.ia3.layer.Linear")


def is_adapter(model: nn.Module, name: str) -> bool:
    """Whether a module is part of what is trained, rather than of the model under it."""
    return any(
        child.lower().startswith("lora_")
        or (_is_wrapper(parent) and child != "base_layer")
        or (child == "prompt_encoder" and hasattr(parent, "peft_config"))
        for parent, child in _steps(model, name)
    )


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_wrapper, model.modules()))


def check_adapters(model: nn.Module, name: str) -> None:
    """Refuses a layer whose adapter would stop working."""
    for parent, _ in _steps(model, name):
        if not _is_wrapper(parent):
            continue
        kind = f"{type(parent).__module__}.{type(parent).__name__}"
        variants = [type(variant).__name__ for variant in getattr(parent, "lora_variant", {}).values()]
        if kind not in _CALLERS or set(variants) - {"DoraLinearVariant"}:
            raise ValueError(
                f"opweld.quantize: {name} has an adapter that may need its dense weight: {', '.join(variants) or kind}."
                " Merge the adapter first, or name the layer in skip"
            )


def _is_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _steps(model: nn.Module, name: str) -> Iterator[tuple[Any, str]]:
    """Each module on the way to `name`, with the name of its next child."""
    for child in name.split(".") if name else ():
        yield model, child
        model = model.get_submodule(child)
