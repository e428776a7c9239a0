"""Launches of the kernels that draw tokens."""

from typing import Any

from torch import Tensor

from opweld.custom_ops.sampling.tokens import reference


def sample_tokens(outputs: tuple[Tensor, Tensor], *arguments: Any) -> None:
    """There are no kernels yet, so every device runs the reference."""
    for output, result in zip(outputs, reference.sample_tokens(*arguments), strict=True):
        output.copy_(result)
