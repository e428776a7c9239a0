"""Which models are text encoders, and which of their modules are the layers."""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from opweld.hf.models import is_decoder

TOKEN_MIXERS = (nn.Conv1d, nn.RNNBase)


def encoders_in(module: nn.Module) -> list[PreTrainedModel]:
    """The module itself, or those that it wraps, as PEFT and sentence-transformers do."""
    if isinstance(module, PreTrainedModel):
        return [module] if _is_encoder(module) else []
    return list(dict.fromkeys(encoder for child in module.children() for encoder in encoders_in(child)))


def _is_encoder(model: PreTrainedModel) -> bool:
    config = model.config
    if not {"input_ids", "attention_mask"} <= set(parameters_of(model)) or model.main_input_name != "input_ids":
        return False
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    causal = [vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)]
    return not any(causal) if causal else not is_decoder(config)


def reader_of_padding(module: nn.Module) -> str | None:
    """What a wrapper has, outside its encoders, that may carry their padded positions into its results."""
    if isinstance(module, PreTrainedModel):
        return None
    if isinstance(module, TOKEN_MIXERS):
        return f"a {type(module).__name__}"
    expansion: Any = getattr(type(module), "query_expansion", None) and module.query_expansion
    if expansion and not expansion.get("attend"):  # ColBERT scores the very tokens that it masks.
        return "query expansion"
    return next(filter(None, map(reader_of_padding, module.children())), None)


def layers_of(module: nn.Module, prefix: str = "") -> list[str]:
    """The names of the modules in the innermost lists of modules that all take a mask."""
    # `named_children` would list a layer that is repeated only once.
    children = [(str(index), child) for index, child in enumerate(module)] if type(module) is nn.ModuleList else []
    within = [
        name for key, child in children or module.named_children() for name in layers_of(child, f"{prefix}{key}.")
    ]
    if within or not all(any("mask" in name for name in parameters_of(child)) for _, child in children):
        return within
    return [prefix + key for key, _ in children]


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    """The names that its class's `forward` takes, in order."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
