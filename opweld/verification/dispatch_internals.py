"""The private torch API through which a check changes what a reference computes."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class ProductsOverflowIfTheyCan(TorchDispatchMode):
    """Within it, an entry of a float16 product is infinite if two roundings of each of its terms could make it so."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket not in _PRODUCTS or result.dtype != torch.float16:
            return result
        (left, right), limits = args[-2:], torch.finfo(result.dtype)
        leeway = 2 * limits.eps * (left.double().abs() @ right.double().abs())
        return result.where(result.abs() + leeway <= limits.max, result * torch.inf)
