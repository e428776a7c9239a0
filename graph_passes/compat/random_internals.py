"""Repairs a fault in Inductor's replacement of random ops, which ends the compiling of a checkpointed graph."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden

KEPT_SIZES = Feature(
    "the repair of Inductor's random ops",
    "dropout under a checkpoint may fail to compile for varying lengths",
    "torch._inductor.fx_passes.joint_graph:replace_random_passes",
    on_request=True,
)


def inputs_never_recomputed() -> contextlib.AbstractContextManager[Any]:
    """The new op's mark, "compute this again in backward", spreads to the graph's inputs that hold its sizes."""
    # Importing Inductor's passes would slow inference that starts from its cache.
    if not torch.is_grad_enabled() or not KEPT_SIZES.is_on:
        return contextlib.nullcontext()
    from torch._inductor.fx_passes import joint_graph

    return overridden(joint_graph, "replace_random_passes", _sparing_inputs)


def _sparing_inputs(replace: Callable[[GraphModule], int], module: GraphModule) -> int:
    count = replace(module)
    for node in module.graph.find_nodes(op="placeholder"):
        node.meta.pop("recompute", None)
    return count
