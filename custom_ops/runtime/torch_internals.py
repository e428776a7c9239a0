"""The private torch APIs that the ops use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

OpOverload = torch._ops.OpOverload
# `torch.compiler.disable`, without importing Dynamo until the first call.
hidden_from_dynamo = torch._disable_dynamo

# What Inductor's own code uses, since the public forms take several microseconds each.
DeviceGuard = torch.cuda._DeviceGuard


def allocator_for(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on the current device of that type."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def current_stream_handle(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def dispatcher_is_observed() -> bool:
    """Whether the profiler or a dispatch mode expects to see each op."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0


def autograd_kernel(
    overload: OpOverload, remember: Callable[[Any, Sequence[Any], Any], None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """For the dispatcher's Autograd key. Calls `remember(ctx, arguments, result)`, `differentiate(ctx, needs, grads)`.

    The kernel of `torch.library.register_autograd` reads the whole schema again for each argument of each call.
    """

    def below_autograd(*arguments: Any) -> Any:
        """The last argument is the dispatcher's set of keys."""
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(arguments[-1] & torch._C._after_autograd_keyset, *arguments[:-1])

    def forward(ctx: Any, *arguments: Any) -> Any:
        result = below_autograd(*arguments)
        remember(ctx, arguments[:-1], result)
        return result

    def backward(ctx: Any, *grads: Any) -> Any:
        return *differentiate(ctx, ctx.needs_input_grad[:-1], grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    recorded: Any = type(f"{overload.namespace}_{overload._opname}", (torch.autograd.Function,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return recorded.apply(*arguments, keys)
        return below_autograd(*arguments, keys)

    return kernel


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


def clamp_passes_gradient_at_bound() -> bool:
    """It does in torch 2.11, and does not in 2.16."""
    with torch.utils._python_dispatch._disable_current_modes(), autograd_inside_op():
        bound = torch.ones((), device="cpu", requires_grad=True)
        # Called directly, since a process that has started autograd's engine cannot use it in a forked child.
        backward: Any = bound.clamp(max=1).grad_fn
        return bool(backward(bound))
