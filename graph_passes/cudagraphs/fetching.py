"""Reads a step's result while the next step runs."""

from collections.abc import Callable

import torch
from torch import Tensor


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The result waits for that copy alone, and not for work that was launched after it."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
