"""The private torch APIs that the ops use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OpOverload = torch._ops.OpOverload


def current_stream_handle(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, in a tenth of the time."""
    return torch._C._cuda_getCurrentRawStream(device_index)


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
