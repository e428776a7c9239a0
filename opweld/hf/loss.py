"""Calls with labels, compiled without their logits, so that the output layer can be fused with the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opweld.graph_passes.compat.torch_internals import without_recompile_limit
from opweld.hf.methods import replace_method, restore_method
from opweld.hf.steps import Compiled, Notices
from opweld.hf.survey import survey


class LossOnly:
    """Stands in for a model's `forward`, which acts as before in a call without labels."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.__setstate__({"model": model, "options": dict(options), "forward": model.forward})

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles for itself."""
        return {name: getattr(self, name) for name in ("model", "options", "forward", "is_installed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model, self.options, self.forward = state["model"], state["options"], state["forward"]
        self.is_installed = state.get("is_installed", True)
        self._compiled = Compiled(_call, self.options)
        self._notices = Notices(f"opweld.accelerate: {type(self.model).__name__}.forward()")
        if self.is_installed:
            vars(self.model)["_opweld_loss"] = self

    def install(self) -> None:
        replace_method(self.model, "forward", self._forward)
        # Looking it up can log a warning, which would break the graph between the logits and the loss.
        self.model.loss_function = self.model.loss_function

    def uninstall(self) -> None:
        restore_method(self.model, "forward", self._forward, self.forward)
        del self.model._opweld_loss
        self.is_installed = False

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        if not self.is_installed:
            return self.forward(*args, **inputs)
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.model.parameters())
        return_dict = self.model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        has_loss = inputs.get("labels") is not None
        drops_logits = has_loss and trains and return_dict
        if torch.compiler.is_compiling():
            return _call(self.forward, args, inputs, drops_logits)
        if trains and self.model.training and not drops_logits:
            which = "that returns a tuple" if has_loss else "without labels="
            self._notices.give(f"the loss is not fused in a call {which}")
        if not has_loss:
            return self.forward(*args, **inputs)
        found = survey(self.model)
        if found.obstacle:
            self._notices.give(f"a call is not compiled, since {found.obstacle}")
            return _call(self.forward, args, inputs, drops_logits)
        with without_recompile_limit():
            return self._compiled.under(found.key)(self.forward, args, inputs, drops_logits)


def _call(forward: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Any], drops_logits: bool) -> Any:
    output = forward(*args, **inputs)
    if not drops_logits:
        return output
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
