"""Twins: shallow copies of modules, which run the same code on the same tensors under another configuration.

A call that runs on twins changes nothing in the user's model, so other threads, copies and saved files see no trace.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from opweld.custom_ops.runtime.features import Feature

Configs = Callable[[Any], Any]
"""From a module's `config` to its twin's."""

TWINS = Feature(
    "the twins of an encoder's modules",
    "accelerate does not skip padding",
    lambda: [vars(nn.Module())[name] for name in ("_modules", "_buffers", "_forward_hooks", "_forward_pre_hooks")],
)
install_recorders = TWINS.get("transformers.utils.output_capturing:maybe_install_capturing_hooks")
_RECORDERS = install_recorders.__module__


def with_attention(name: str) -> Configs:
    """Copies each configuration once. The property would set the attention of shared sub-configurations too."""
    copies: dict[int, Any] = {}

    def twin_of(config: Any) -> Any:
        if id(config) not in copies:
            copies[id(config)] = copy.copy(config)
            if hasattr(config, "_attn_implementation"):
                copies[id(config)]._attn_implementation_internal = name
        return copies[id(config)]

    return twin_of


def is_recorder(hook: Callable[..., Any]) -> bool:
    """Whether transformers collects hidden states or attention weights by this hook."""
    return getattr(hook, "__module__", None) == _RECORDERS


def with_forwards(module: nn.Module, forwards: dict[str, Any], configs: Configs) -> Any:
    """A twin in which each submodule that `forwards` leads to, name by name, has `forward(submodule, ...)` instead."""
    children = dict(module._modules)
    for name, entry in forwards.items():
        child: Any = children[name]
        if isinstance(entry, dict):
            children[name] = with_forwards(child, entry, configs)
        else:
            children[name] = _twin(child, configs, forward=entry.__get__(child))
    return _twin(module, configs, _modules=children)


def for_compiling(module: Any, configs: Configs) -> Any:
    """Has `configs` throughout, and no hooks: the recorders are idle within a layer, and would break its graph."""
    if module is None:
        return None
    children = {name: for_compiling(child, configs) for name, child in module._modules.items()}
    if children == module._modules and "config" not in vars(module) and not module._forward_hooks:
        return module
    return _twin(module, configs, _modules=children, _forward_hooks=type(module._forward_hooks)())


def for_probing(module: Any, configs: Configs) -> Any:
    """A twin of every module, in eval mode and with no forward hooks, which a call may change as it likes."""
    if module is None:
        return None
    hooks = {name: type(table)() for name, table in vars(module).items() if name.startswith("_forward_")}
    children = {name: for_probing(child, configs) for name, child in module._modules.items()}
    twin = _twin(module, configs, _modules=children, _buffers=dict(module._buffers), training=False, **hooks)
    vars(twin).pop("_output_capturing_hooks_installed", None)
    return twin


def _twin(module: nn.Module, configs: Configs, **changes: Any) -> Any:
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module))
    for bound_to_the_original in ("forward", "_compiled_call_impl"):
        state.pop(bound_to_the_original, None)
    if "config" in state:
        state["config"] = configs(state["config"])
    state.update(changes)
    return twin
