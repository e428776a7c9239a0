"""Repairs a fault in the scheduler of older releases of Inductor, which gives wrong results on a CPU."""

import functools
from typing import Any

import torch

from opweld.custom_ops.runtime.features import Feature

ORDERED_WRITES = Feature(
    "the repair of Inductor's scheduler",
    "on a CPU it may overwrite a tensor that is still to be read",
    "torch._inductor.dependencies:MemoryDep",
    "torch._inductor.scheduler:SchedulerNode.add_fake_dep",
    "torch._inductor.scheduler:SchedulerNode.recompute_size_and_body",
    "torch._inductor.scheduler:SchedulerNode.set_read_writes",
    on_request=True,
)
_SOUND_RELEASE = "2.16"  # The earliest that is known not to need the repair, which does no harm where it is not needed.


@functools.cache
def keep_writes_after_reads() -> None:
    """When the C++ backend reshapes a node's loops, the node forgets which readers of a tensor it has to wait for.

    A cache's state can then be overwritten before a product has read it. The repair stays for the whole process, since
    a backward graph is compiled long after the backend has returned.
    """
    if torch.__version__ >= _SOUND_RELEASE or not ORDERED_WRITES.is_on:
        return
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode

    reshape_loops = SchedulerNode.recompute_size_and_body

    @functools.wraps(reshape_loops)
    def in_order(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        orderings = [each for each in node.read_writes.reads if not isinstance(each, MemoryDep)]
        reshape_loops(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))
        for ordering in orderings:
            node.add_fake_dep(ordering)

    SchedulerNode.recompute_size_and_body = in_order  # type: ignore[assignment, method-assign]
