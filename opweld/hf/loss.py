"""The stand-ins through which a decoder's own calls are compiled in training."""

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache

from opweld.graph_passes.compat.torch_internals import without_recompile_limit
from opweld.hf.methods import Method, original, replace_method, restore_method
from opweld.hf.module_internals import hooks_of
from opweld.hf.steps import Compiled, Notices
from opweld.hf.survey import survey
from opweld.hf.training import trl_head
from opweld.hf.training.layer_internals import TRAINING
from opweld.hf.training.layers import Layers, let_lengths_vary

_OUTPUT = "opweld_output"
"""The keyword by which the backbone is asked for its output, with None, and then given it."""
_STORED = {"model": None, "options": None, "forward": None, "is_installed": True, "loss_only": True, "backbones": ()}


class _Computed(BaseException):
    """Carries the backbone's output out of the model's `forward`."""


class Training:
    """Stands in for the `forward` of a model and of its backbone, which act as before outside training.

    A call with labels runs the model's `forward` twice: as it is until the backbone returns, and then compiled with
    that output given. So the graph holds the output layer, the loss and whatever lies between, and no decoder layer.
    """

    def __init__(self, model: Any, options: Mapping[str, Any], loss_only: bool) -> None:
        self.__setstate__({"model": model, "options": dict(options), "forward": model.forward, "loss_only": loss_only})

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles for itself."""
        return {name: vars(self)[name] for name in _STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _STORED | state
        self.model, self.options, self.forward = state["model"], state["options"], state["forward"]
        self.is_installed, self.loss_only = state["is_installed"], state["loss_only"]
        self.backbones: list[_Backbone] = list(state["backbones"])
        self._notices = Notices(f"opweld.accelerate: {type(self.model).__name__}.forward()")
        self._layers, self._head = Layers(self.options, self._notices), Compiled(_call, self.options)
        self._has_trained = self._is_running = False
        if self.is_installed:
            vars(self.model)["_opweld_loss"] = self

    def install(self) -> None:
        replace_method(self.model, "forward", self._forward)
        self._stand_in_for_backbones()
        # Looking it up can log a warning, which would break the graph between the logits and the loss.
        self.model.loss_function = self.model.loss_function

    def _stand_in_for_backbones(self) -> None:
        """The decoder may lie deeper than the backbone, and the model may call either."""
        if not self.backbones:
            modules = dict.fromkeys((self.model.base_model, self.model.get_decoder()))
            self.backbones = [_Backbone(self, module) for module in modules if module is not self.model]

    def uninstall(self) -> None:
        restore_method(self.model, "forward", self._forward, self.forward)
        for backbone in self.backbones:
            restore_method(backbone.module, "forward", backbone, backbone.replaced)
        trl_head.forget(self.model)
        del self.model._opweld_loss
        self.is_installed = False

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.model.parameters())

    def _takes(self, inputs: Mapping[str, Any]) -> bool:
        """Calls that train, and those beside them: of a reference, or to evaluate. A lone one would not repay it."""
        if not self.is_installed or self._is_running or not TRAINING.is_on:
            return False
        if (self.model.training or inputs.get("labels") is not None) and self._trains():
            self._has_trained = True
            return True
        generates = any(isinstance(each, Cache) for each in inputs.values()) or inputs.get("use_cache")
        return (self.model.training or self._has_trained) and not generates

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        if not self.is_installed or (inputs.get("labels") is None and not self.loss_only):
            return self.forward(*args, **inputs)
        return_dict = self.model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        has_loss, trains = inputs.get("labels") is not None, self._trains()
        drops_logits = self.loss_only and has_loss and trains and return_dict
        if torch.compiler.is_compiling():
            return _call(self.forward, args, inputs, drops_logits)
        if self.loss_only and trains and self.model.training and not drops_logits:
            which = "that returns a tuple" if has_loss else "without labels="
            self._notices.give(f"the logits are kept in a call {which}")
        if not has_loss or not self._takes(inputs):
            return _call(self.forward, args, inputs, drops_logits)
        self._stand_in_for_backbones()  # Format version 1 had none.
        key, obstacle = self._survey_head()
        if obstacle:
            self._notices.give(f"the loss is not compiled, since {obstacle}")
            return _call(self.forward, args, inputs, drops_logits)
        try:
            result = _call(self.forward, args, inputs | {_OUTPUT: None}, drops_logits)
        except _Computed as computed:
            output = computed.args[0]
        else:
            self._notices.give("the loss is not compiled, since the model passes no keywords on to its backbone")
            return result
        let_lengths_vary([output[0], inputs["labels"], inputs.get("shift_labels")])
        with without_recompile_limit():
            return self._head.under(key)(self.forward, args, inputs | {_OUTPUT: output}, drops_logits)

    def _survey_head(self) -> tuple[int, str | None]:
        if not any(
            each.kind is each.VAR_KEYWORD for each in inspect.signature(type(self.model).forward).parameters.values()
        ):
            return 0, "the model's forward takes no further keywords"
        backbones = [each.module for each in self.backbones]
        if any(map(hooks_of, backbones)):
            return 0, "the backbone has a hook, which would run twice"
        found = survey(
            nn.ModuleDict({name: each for name, each in self.model.named_children() if each not in backbones})
        )
        return found.key, found.obstacle

    def run_backbone(self, forward: Method, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        if inputs.get(_OUTPUT) is not None:
            return inputs[_OUTPUT]
        if torch.compiler.is_compiling() or not (_OUTPUT in inputs or self._takes(inputs)):
            return forward(*args, **inputs)
        trl_head.serve(self.model)
        self._is_running = True
        try:
            with self._layers.standing_in(self.model.get_decoder()):
                output = forward(*args, **{name: value for name, value in inputs.items() if name != _OUTPUT})
        finally:
            self._is_running = False
        if _OUTPUT in inputs:
            raise _Computed(output)
        return output


LossOnly = Training
"""Its name in format version 1."""


class _Backbone:
    def __init__(self, training: Training, module: nn.Module) -> None:
        self.training, self.module, self.replaced = training, module, vars(module).get("forward")

        # A method, which Dynamo knows by its code. It would compile again for each model that held a partial.
        def forward(self: _Backbone, *args: Any, **inputs: Any) -> Any:
            return self.forward(*args, **inputs)

        forward.__wrapped__ = type(module).forward  # type: ignore[attr-defined]
        vars(module)["forward"] = MethodType(forward, self)

    def forward(self, *args: Any, **inputs: Any) -> Any:
        return self.training.run_backbone(original(self.module, "forward", self.replaced), args, inputs)


def _call(forward: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Any], drops_logits: bool) -> Any:
    output = forward(*args, **inputs)
    if not drops_logits:
        return output
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
