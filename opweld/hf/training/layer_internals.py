"""The private names of torch and transformers that compiling a layer by itself needs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opweld.custom_ops.runtime.features import Feature

TRAINING = Feature(
    "the compiling of layers in training",
    "accelerate leaves training as it is",
    "torch._dynamo:config.patch",
    "torch._dynamo:config.skip_fwd_side_effects_in_bwd_under_checkpoint",
)
TracingError = TRAINING.get("torch._dynamo.exc:TorchDynamoException")
_collector = TRAINING.get("transformers.utils.output_capturing:_active_collector")


def side_effects_in_forward_alone() -> AbstractContextManager[Any]:
    """Otherwise Dynamo refuses a checkpointed layer that so much as sets a variable and puts it back."""
    settings: Any = torch._dynamo.config
    return settings.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def checkpoints_plainly(layer: nn.Module) -> bool:
    """Whether it does so by torch's own function, with no offloading and no policy."""
    function: Any = vars(layer).get("_gradient_checkpointing_func")
    settings = getattr(function, "keywords", {})
    return getattr(function, "func", function) is checkpoint and settings.keys() <= {"use_reentrant", "debug"}


def collected_outputs() -> dict[str, list[Any]]:
    """The lists to which transformers' hooks within a layer add, such as that of the routers' logits."""
    lists = (_collector.get() or {}).items()
    return {name: each for name, each in lists if isinstance(each, list) and name != "hidden_states"}


@contextmanager
def collecting(names: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
    """Gives those hooks new lists. Dynamo would compile a layer for each length of the model's."""
    lists: dict[str, list[Any]] = {name: [] for name in names}
    token = _collector.set(lists)
    try:
        yield lists
    finally:
        _collector.reset(token)
