"""Within `generate()`, an encoder-decoder's encoder runs compiled, whoever calls it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opweld.hf.methods import original, restore_method
from opweld.hf.steps import Compiled, prefill_options
from opweld.hf.survey import survey
from opweld.hf.training.layers import let_lengths_vary

_PLAIN = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}


def encode(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


class Encoding:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._compiled = Compiled(encode, prefill_options(options))

    @contextmanager
    def standing_in(self, encoder: nn.Module) -> Iterator[None]:
        stand_in = _StandIn(encoder, self._compiled)
        try:
            yield
        finally:
            restore_method(encoder, "forward", stand_in, stand_in.replaced)


class _StandIn:
    """The calls that it leaves uncompiled are those for which the decoder's loop logs a reason."""

    def __init__(self, encoder: Any, compiled: Compiled) -> None:
        self.encoder, self.compiled, self.replaced = encoder, compiled, vars(encoder).get("forward")

        def forward(self: _StandIn, *args: Any, **kwargs: Any) -> Any:
            return self.forward(*args, **kwargs)

        forward.__wrapped__ = type(encoder).forward  # type: ignore[attr-defined]
        vars(encoder)["forward"] = MethodType(forward, self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        encoder, forward = self.encoder, original(self.encoder, "forward", self.replaced)
        asked = {name: kwargs.get(name) for name in _PLAIN}
        config = getattr(encoder, "config", None)
        settled = {name: getattr(config, name, _PLAIN[name]) if x is None else x for name, x in asked.items()}
        if settled != _PLAIN or encoder.training or torch.is_grad_enabled() or (found := survey(encoder)).obstacle:
            return forward(*args, **kwargs)
        inputs = {name: _copied(value) for name, value in sorted((self._by_name(args) | kwargs | _PLAIN).items())}
        let_lengths_vary(list(inputs.values()))
        return self.compiled.under(found.key)(forward, inputs)

    def _by_name(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """With the defaults. Whisper spells the call one way to detect the language, and another to transcribe."""
        _, *parameters = inspect.signature(type(self.encoder).forward).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        return defaults | {each.name: value for each, value in zip(parameters, args, strict=False)}


def _copied(value: Any) -> Any:
    """Other strides would compile again, and the marks of dynamic sizes must not stay on the caller's tensor."""
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
