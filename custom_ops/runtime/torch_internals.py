"""The private torch APIs that the ops use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OpOverload = torch._ops.OpOverload


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Record gradients in an op's implementation, which the dispatcher runs with autograd switched off."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield
