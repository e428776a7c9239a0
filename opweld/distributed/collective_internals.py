"""torch's functional collectives, which are still private. Unlike the public ones, they trace and have gradients.

Groups go by name, as they do in a graph. Nothing here is looked up before it is called, since some builds of torch have
no torch.distributed.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

if dist.is_available():
    import torch.distributed._functional_collectives  # registers the gradients

_collectives = torch.ops._c10d_functional


def name_of(group: Any) -> str:
    chosen: Any = dist.group.WORLD if group is None else group
    return chosen.group_name


def group_named(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def size_of(group_name: str) -> int:
    return dist.distributed_c10d._get_group_size_by_name(group_name)  # type: ignore[arg-type]


def all_gather(vector: Tensor, group_name: str) -> Tensor:
    """Every rank's vector, as the rows of a matrix."""
    return _collectives.wait_tensor(_collectives.all_gather_into_tensor(vector[None], size_of(group_name), group_name))


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group_name: str) -> Tensor:
    """Send runs of rows of the lengths in `sent` to the ranks in turn, and join the runs that come from them."""
    return _collectives.wait_tensor(_collectives.all_to_all_single(rows, received, sent, group_name))


assert_on_device = torch._assert_async
