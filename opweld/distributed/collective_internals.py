"""torch's functional collectives, which are still private. Unlike the public ones, they trace and have gradients.

Groups go by name, as they do in a graph. Nothing here is looked up before it is called, since some builds of torch have
no torch.distributed.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from opweld.custom_ops.runtime.features import Feature

_NEEDS = (
    "torch.distributed._functional_collectives:all_to_all_single",  # The import registers the gradients.
    "torch.distributed.distributed_c10d:_get_group_size_by_name",
    "torch.distributed.distributed_c10d:_resolve_process_group",
    "torch:ops._c10d_functional.all_gather_into_tensor",
    "torch:ops._c10d_functional.all_to_all_single",
    "torch:ops._c10d_functional.wait_tensor",
)
COLLECTIVES = Feature(
    "the collectives that compile",
    "an exchange of tokens breaks the graph",
    *(_NEEDS if dist.is_available() else ()),
)
_FUNCTIONAL = COLLECTIVES.is_on  # A constant, since Dynamo traces the functions below.

_collectives = torch.ops._c10d_functional
_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()


def name_of(group: Any) -> str:
    chosen: Any = dist.group.WORLD if group is None else group
    return chosen.group_name if _FUNCTIONAL else _remember(chosen)


@torch.compiler.disable
def _remember(group: Any) -> str:
    _groups[group.group_name] = group
    return group.group_name


def group_named(name: str) -> Any:
    if not _FUNCTIONAL:
        return _groups[name]
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def size_of(group_name: str) -> int:
    if not _FUNCTIONAL:
        return _groups[group_name].size()
    return dist.distributed_c10d._get_group_size_by_name(group_name)  # type: ignore[arg-type]


def all_gather(vector: Tensor, group_name: str) -> Tensor:
    """Every rank's vector, as the rows of a matrix."""
    ranks = size_of(group_name)
    if not _FUNCTIONAL:
        return all_to_all(vector.expand(ranks, -1), [1] * ranks, [1] * ranks, group_name)
    return _collectives.wait_tensor(_collectives.all_gather_into_tensor(vector[None], ranks, group_name))


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group_name: str) -> Tensor:
    """Send runs of rows of the lengths in `sent` to the ranks in turn, and join the runs that come from them."""
    if not _FUNCTIONAL:
        return _public_all_to_all(rows, sent, received, group_name)
    return _collectives.wait_tensor(_collectives.all_to_all_single(rows, received, sent, group_name))


@torch.compiler.disable
def _public_all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group_name: str) -> Tensor:
    return _Exchange.apply(rows, list(sent), list(received), _groups[group_name])


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None
