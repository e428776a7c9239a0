"""Runs a decoder's layers compiled, each with its own gradient checkpoint inside its graph.

There the compiler sees which results backward reads, and computes no other again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic, without_recompile_limit
from opweld.graph_passes.options import Options
from opweld.hf.layer_options import LAYER_OPTIONS
from opweld.hf.steps import Compiled, Notices, log
from opweld.hf.survey import survey
from opweld.hf.training import layer_internals
from opweld.hf.training.layer_internals import TracingError


def layers_in(decoder: nn.Module) -> list[nn.Module]:
    lists = (child for child in decoder.children() if isinstance(child, nn.ModuleList))
    return [layer for each in lists for layer in each if isinstance(layer, GradientCheckpointingLayer)]


def let_lengths_vary(values: Sequence[Any]) -> None:
    """So that the first graph serves every batch. Only a hidden state's last size is known to be fixed."""
    for value in values:
        if isinstance(value, tuple | list | dict):
            let_lengths_vary(list(value.values()) if isinstance(value, dict) else value)
        elif isinstance(value, Tensor):
            for axis in range(value.dim() - (value.dim() == 3 and value.is_floating_point())):
                maybe_mark_dynamic(value, axis)


class Layers:
    def __init__(self, options: Mapping[str, Any], notices: Notices) -> None:
        self._compiled, self._notices = Compiled(_run, options, fullgraph=True), notices
        self._options = Options.parse(options=options)
        self._untraceable: dict[int, str] = {}

    @contextlib.contextmanager
    def standing_in(self, decoder: nn.Module) -> Iterator[None]:
        """Backward never calls a layer again, so nothing of ours need stay on it."""
        layers = layers_in(decoder)
        if not layers:
            self._notices.give(f"no layer is compiled, since {type(decoder).__name__} holds no list of them")
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(layers):
                own, found = vars(layer), survey(layer)
                checkpoints = bool(layer.gradient_checkpointing and layer.training)
                reason = found.obstacle or self._untraceable.get(found.key)
                if "forward" in own:
                    reason = "another library has replaced its forward"
                elif checkpoints and not layer_internals.checkpoints_plainly(layer):
                    reason = "its checkpoint offloads or has settings of its own"
                if reason:
                    self._notices.give(f"a layer is not compiled, since {reason}")
                    continue
                own["forward"] = functools.partial(self._call, layer, index, found.key, checkpoints)
                stack.callback(own.pop, "forward")
                if checkpoints:
                    own["gradient_checkpointing"] = False
                    stack.callback(own.__setitem__, "gradient_checkpointing", True)
            stack.callback(LAYER_OPTIONS.reset, LAYER_OPTIONS.set(self._options))
            stack.enter_context(without_recompile_limit())
            stack.enter_context(layer_internals.side_effects_in_forward_alone())
            yield

    def _call(self, layer: nn.Module, index: int, key: int, checkpoints: bool, /, *args: Any, **kwargs: Any) -> Any:
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        if cache is not None and checkpoints:  # As transformers does, or backward would write to it again.
            (args, kwargs), cache = _replaced(args, kwargs, cache, None), None
        checkpoints, lists = checkpoints and torch.is_grad_enabled(), layer_internals.collected_outputs()
        obstacle = self._untraceable.get(key)
        if cache is not None and not _is_empty(cache, index):
            self._notices.give("a layer is not compiled, since it has a cache with a past or a state: use_cache=False")
        elif not obstacle:
            let_lengths_vary((*args, *kwargs.values()))
            given = (args, kwargs) if cache is None else _replaced(args, kwargs, cache, _Keeper)
            try:
                result, kept, collected = self._compiled.under(key)(layer, checkpoints, tuple(lists), *given)
            except TracingError as error:
                log.debug("could not compile a %s", type(layer).__name__, exc_info=True)
                obstacle = f"it cannot be traced whole ({' '.join(str(error).strip().splitlines()[:2])})"
            else:
                for keys, values in kept:
                    cache.update(keys, values, index)  # type: ignore[union-attr]
                for name, items in collected.items():
                    lists[name] += items
                return result
        eagerly = functools.partial(_without_own_checkpoint, layer, **kwargs)
        result = checkpoint(eagerly, *args, use_reentrant=False) if checkpoints else eagerly(*args)
        if obstacle:  # Only now is it known that the fault was not in the call.
            self._untraceable[key] = obstacle
            self._notices.give(f"a layer is not compiled, since {obstacle}")
        return result


class _Keeper:
    """Stands for an empty cache. The real one would be traced for each layer's index."""

    def __init__(self) -> None:
        self.kept: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.kept.append((keys, values))
        return keys, values


def _run(
    layer: nn.Module, checkpoints: bool, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    def call() -> tuple[Any, ...]:
        keeper = _Keeper()
        own_args, own_kwargs = _replaced(args, kwargs, _Keeper, keeper)
        # With compiling turned off, backward calls this again, when the layer has its own checkpoint back.
        forward: Callable[..., Any] = type(layer).forward if torch.compiler.is_compiling() else _without_own_checkpoint
        with layer_internals.collecting(names) as collected:
            return forward(layer, *own_args, **own_kwargs), keeper.kept, collected

    return checkpoint(call, use_reentrant=False) if checkpoints else call()


def _without_own_checkpoint(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward: Callable[..., Any] = type(layer).forward
    was, vars(layer)["gradient_checkpointing"] = layer.gradient_checkpointing, False
    try:
        return forward(layer, *args, **kwargs)
    finally:
        vars(layer)["gradient_checkpointing"] = was


def _replaced(args: Sequence[Any], kwargs: Mapping[str, Any], old: object, new: object) -> tuple[Any, Any]:
    return [new if each is old else each for each in args], {
        name: new if each is old else each for name, each in kwargs.items()
    }


def _is_empty(cache: Cache, index: int) -> bool:
    layer = cache.layers[index] if index < len(cache.layers) else None
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and not cache.get_seq_length(index)
