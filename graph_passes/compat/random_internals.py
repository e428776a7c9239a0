"""Repairs a fault in Inductor's replacement of random ops, which ends the compiling of a checkpointed graph."""

import functools

from torch.fx import GraphModule

from opweld.custom_ops.runtime.features import Feature

KEPT_SIZES = Feature(
    "the repair of Inductor's random ops",
    "dropout under a checkpoint may fail to compile for varying lengths",
    "torch._inductor.fx_passes.joint_graph:replace_random_passes",
    on_request=True,
)


@functools.cache
def never_recompute_inputs() -> None:
    """The new op's mark, "compute this again in backward", spreads to the graph's inputs that hold its sizes."""
    if not KEPT_SIZES.is_on:
        return
    from torch._inductor.fx_passes import joint_graph

    replace = joint_graph.replace_random_passes

    @functools.wraps(replace)
    def sparing_inputs(module: GraphModule) -> int:
        count = replace(module)
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta.pop("recompute", None)
        return count

    joint_graph.replace_random_passes = sparing_inputs  # type: ignore[assignment]
