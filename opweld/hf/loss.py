"""Calls with labels, compiled without their logits, so that the output layer can be fused with the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from opweld.graph_passes.backend import backend
from opweld.hf.methods import replace_method


class LossOnly:
    """Stands in for a model's `forward`, which acts as before in a call without labels."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.model, self.options, self.forward = model, dict(options), model.forward
        self.compiled: Callable[..., Any] | None = None

    def install(self) -> None:
        replace_method(self.model, "forward", self._forward, self.forward)
        # Looking it up can log a warning, which would break the graph between the logits and the loss.
        self.model.loss_function = self.model.loss_function

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        if inputs.get("labels") is None or not inputs.get("return_dict", self.model.config.return_dict):
            return self.forward(*args, **inputs)
        if torch.compiler.is_compiling():
            return _without_logits(self.forward, args, inputs)
        if self.compiled is None:
            self.compiled = torch.compile(_without_logits, backend=backend, options=self.options)
        return self.compiled(self.forward, args, inputs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles for itself."""
        return vars(self) | {"compiled": None}


def _without_logits(forward: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
    output = forward(*args, **inputs)
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
