"""The private torch API through which a check changes what an op or a reference computes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opweld.custom_ops.runtime.launch import Launch, intercepted_launches, launches_are_intercepted

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_PRODUCTS = {*_MATRIX_PRODUCTS, aten.mv, aten.dot, aten.linalg_solve_triangular}
_SUMS = {
    aten.add, aten.sub, aten.sum, aten.mean, aten.cumsum,
    aten.index_put, aten.index_add, aten.scatter_add, aten.embedding_dense_backward,
}  # fmt: skip
_APPROXIMATED = {aten.exp, aten.sigmoid, aten.rsqrt}
# These have sums or exponentials inside.
_DECOMPOSITIONS = get_decompositions([
    aten._softmax, aten._softmax_backward_data, aten._log_softmax, aten._log_softmax_backward_data, aten.logsumexp,
    aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward, aten.softplus, aten.softplus_backward,
    aten.sigmoid_backward, aten.tanh_backward,
])  # fmt: skip


class PoisonedAllocations(TorchDispatchMode):
    """A mode belongs to the thread that entered it, and autograd takes it along to the thread of a backward."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "opweld" and not args[0].is_meta:
            # The op is entered below the modes, so that this one can stay on. A replay would allocate without the
            # dispatcher, and there is none while launches are intercepted.
            backend = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, args[0].device.type.upper()))
            with self, nullcontext() if launches_are_intercepted() else intercepted_launches(_run_unobserved):
                return func.redispatch(backend, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _ALLOCATIONS and result.dtype != torch.bool:
            result.fill_(torch.nan if result.is_floating_point() else torch.iinfo(result.dtype).max // 2)
        return result


def _run_unobserved(launch: Launch) -> None:
    with _disable_current_modes():  # The interpreter makes many small calls of torch.
        launch.run()


class RoundedTerms(TorchDispatchMode):
    """Within it, every float64 term of a sum is moved by about one rounding. Each `salt` moves them otherwise.

    That is a rounding to float32, in which kernels add. The arguments and values of `exp` and `rsqrt` get one too,
    since a GPU approximates them. Operands of the tensor cores and stored products are rounded to `dtype`, unless they
    are values of it. So are the terms of a backward's reductions, with `backward_sums`.
    """

    def __init__(self, dtype: torch.dtype, salt: int, backward_sums: bool = False) -> None:
        super().__init__()
        self._dtype, self._frequency, self._backward_sums = dtype, 1e9 * (2 + salt) ** 0.5, backward_sums

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DECOMPOSITIONS:
            with self:
                return _DECOMPOSITIONS[func](*args, **kwargs or {})
        op = func.overloadpacket
        if op is aten.rsub:  # A saturated tanh is 1 in any precision, and GELU multiplies `1 - tanh^2` by a cube.
            return func(self._rounded(args[0], torch.float32).where(args[0] != 1, args[0]), *args[1:], **kwargs or {})
        if op in _PRODUCTS or op in _SUMS or op in _APPROXIMATED:
            is_stored = self._backward_sums and op is aten.sum and torch._C._current_autograd_node() is not None
            dtype = self._dtype if op in _PRODUCTS or is_stored else torch.float32
            result = func(*(self._rounded(value, dtype) for value in args), **kwargs or {})
            return result if op in _SUMS else self._rounded(result, dtype)
        return func(*args, **kwargs or {})

    def _rounded(self, x: Any, dtype: torch.dtype) -> Any:
        if not isinstance(x, Tensor) or x.dtype != torch.float64:
            return x
        # Half a step, but a whole one of float32, in which each partial sum is rounded too.
        step = torch.finfo(torch.float32).eps
        reach = x.abs().reciprocal_().mul_(underflow_of(dtype)).clamp_(max(torch.finfo(dtype).eps / 2, step), 1)
        if dtype != torch.float32:
            reach.masked_fill_(x.to(dtype) == x, step)
        # As in a true rounding, equal values stay equal: ties hold, and so does a row that a mask has flattened.
        direction = x.frexp().mantissa.mul_(self._frequency).sin_().nan_to_num_(0)
        return x * direction.mul_(reach).add_(1)


def underflow_of(dtype: torch.dtype) -> float:
    """The most that a value near 0 loses. Kernels compute in float32, whose subnormals a GPU may flush to 0."""
    limits = torch.finfo(dtype)
    return max(limits.smallest_normal * limits.eps / 2, torch.finfo(torch.float32).smallest_normal)


class ProductsOverflowIfTheyCan(TorchDispatchMode):
    """Within it, an entry of a float16 product is infinite if two roundings of each of its terms could make it so."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket not in _MATRIX_PRODUCTS or result.dtype != torch.float16:
            return result
        (left, right), limits = args[-2:], torch.finfo(result.dtype)
        leeway = 2 * limits.eps * (left.double().abs() @ right.double().abs())
        return result.where(result.abs() + leeway <= limits.max, result * torch.inf)
