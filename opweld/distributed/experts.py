"""Expert parallelism: `fused_moe` over a process group."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opweld.distributed.exchange import checked_group, send
from opweld.fake_impls import experts as fake
from opweld.fake_impls.checks import Checks
from opweld.fake_impls.dispatch import check_packing
from opweld.functional import products

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_OP = "distributed.fused_moe"


def fused_moe(
    x: Tensor,
    w13: products.Weight,
    w2: products.Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    *,
    group: "ProcessGroup | None" = None,
    capacity: int | None = None,
) -> Tensor:
    """Expert parallelism: `opweld.fused_moe` with this rank's tokens and experts, over a process group.

    The arguments that are not listed here are those of `opweld.fused_moe`. Every rank must make the call, and run its
    backward. An expert's gradient is the sum over the losses of all ranks, so do not reduce it again.

    Args:
        x: [T, H]: this rank's tokens, as is the result. Ranks may hold different numbers of tokens, or none.
        w13, w2: The weights of this rank's L experts. All ranks hold equally many.
        topk_ids: [T, k], for k up to 64. They are global: expert e is on rank `e // L`. An id that names no expert
            contributes nothing.
        group: Of up to 1,024 ranks; by default all.
        capacity: The most tokens that one rank sends to one rank, the same on all. With it every shape is fixed and the
            host never waits, so the call compiles whole and a CUDA graph can capture it. The most tokens that any rank
            holds always suffice. If there are more to send, every rank fails.
    """
    gating = (activation, alpha, limit, up_offset, interleaved)

    def check(checks: Checks, ranks: int) -> None:
        if isinstance(w13, Tensor) and isinstance(w2, Tensor):
            fake.fused_moe_forward(x, w13, w2, topk_weights, topk_ids, b13, b2, *gating, False)
        check_packing(checks, x, topk_weights, topk_ids, ranks * w2.shape[0], ranks, capacity)

    ranks, group_name = checked_group(_OP, group, x.device, check)
    parameters = [each for each in (w13, w2, b13, b2) if isinstance(each, Tensor)]

    def run() -> Tensor:
        routed = (x, topk_weights, topk_ids, ranks * w2.shape[0], capacity)
        arrivals, way_back = send(_OP, *routed, ranks, group_name, w2.shape[2], parameters)
        layer = (arrivals.rows, w13, w2, arrivals.weights, arrivals.ids, b13, b2)
        return way_back.sum(products.run_experts(*layer, gating, arrivals.pairs))

    return _outside_the_graph(run) if capacity is None else run()


_outside_the_graph = torch.compiler.disable(
    lambda run: run(), reason="opweld.distributed.fused_moe reads its sizes on the host unless it is given a capacity"
)
