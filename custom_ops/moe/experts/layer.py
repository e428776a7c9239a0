"""The arguments of a layer of experts, as its launchers hand them to one another."""

from typing import Any, NamedTuple

from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments


class Gate(NamedTuple):
    activation: str
    alpha: float
    limit: float | None
    up_offset: float
    interleaved: bool

    def arguments(self) -> dict[str, Any]:
        return gating_arguments(self.activation, self.alpha, self.limit, self.up_offset)


class Experts(NamedTuple):
    w13: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    b13: Tensor | None
    b2: Tensor | None


def split_arguments(arguments: tuple[Any, ...]) -> tuple[Experts, Gate, tuple[Any, ...]]:
    """From those that follow `x` in each of fused_moe's ops. The last part is particular to the op."""
    return Experts(*arguments[:6]), Gate(*arguments[6:11]), arguments[11:]
