"""The private torch APIs that the ops use, each with a slower way that is public."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from opweld.custom_ops.runtime.features import Feature

Result = TypeVar("Result")

if TYPE_CHECKING:
    from torch._ops import OpOverload
else:
    OpOverload = type(torch.ops.aten.add.Tensor)

# What Inductor's own code uses, since the public forms take several microseconds each.
QUICK_CALLS = Feature("the quick forms of torch's calls", "an op takes some microseconds more of the host")
DeviceGuard = QUICK_CALLS.get("torch.cuda:_DeviceGuard", torch.cuda.device)


def _public_stream_handle(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


current_stream_handle: Callable[[int], int] = _public_stream_handle
if torch.backends.cuda.is_built():
    current_stream_handle = QUICK_CALLS.get("torch._C:_cuda_getCurrentRawStream", _public_stream_handle)

_ALLOCATORS = {kind: QUICK_CALLS.get(f"torch._C:_dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}


def allocator_for(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on that device, which must be current."""
    if QUICK_CALLS.is_on:
        return _ALLOCATORS[device.type]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


DIRECT_CALLS = Feature(
    "direct calls of the ops",
    "compiled code calls them through the dispatcher",
    "torch.autograd.profiler:_is_profiler_enabled",
    "torch._C:_len_torch_dispatch_stack",
)


def _is_observed() -> bool:
    """Whether the profiler or a dispatch mode expects to see each op."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0


dispatcher_is_observed: Callable[[], bool] = _is_observed if DIRECT_CALLS.is_on else lambda: True

LEAN_REGISTRATION = Feature(
    "the ops' own autograd kernels",
    "they have those of torch.library.custom_op, which take longer",
    "torch._C:_AutoDispatchBelowAutograd",
    "torch._C:_after_autograd_keyset",
    "torch._C:_any_requires_grad",
    "torch._ops:OpOverload.redispatch",
)
# `torch.compiler.disable`, without importing Dynamo until the first call.
hidden_from_dynamo = LEAN_REGISTRATION.get("torch:_disable_dynamo")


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
    recorded: Any = type(overload.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return recorded.apply(*arguments, keys)
        return below_autograd(*arguments, keys)

    return kernel


AUTOGRAD_INSIDE_OPS = Feature(
    "autograd within an op",
    "a reference is differentiated in a thread of its own",
    "torch._C:DispatchKey.AutogradFunctionality",
    "torch._C:DispatchKey.ADInplaceOrView",
    "torch._C:_SetExcludeDispatchKeyGuard",
    "torch.utils._python_dispatch:_disable_current_modes",
)


def with_autograd(compute: Callable[[], Result]) -> Result:
    """Record gradients in an op's implementation, which the dispatcher runs with autograd switched off."""
    if not AUTOGRAD_INSIDE_OPS.is_on:
        return _in_new_thread(compute)
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        return compute()


def _in_new_thread(compute: Callable[[], Result]) -> Result:
    """Which starts with none of the caller's modes."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> Result:
        if stream is not None:
            torch.cuda.set_stream(stream)
        # Autograd's thread for the device may be the caller, which is waiting.
        with torch.autograd.set_multithreading_enabled(False):
            return compute()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def clamp_passes_gradient_at_bound() -> bool:
    """It does in torch 2.11, and does not in 2.16."""

    def passes() -> bool:
        bound = torch.ones((), device="cpu", requires_grad=True)
        # Called directly, since a process that has started autograd's engine cannot use it in a forked child.
        backward: Any = bound.clamp(max=1).grad_fn
        return bool(backward(bound))

    if not AUTOGRAD_INSIDE_OPS.is_on:
        return _in_new_thread(passes)
    with torch.utils._python_dispatch._disable_current_modes():
        return with_autograd(passes)
