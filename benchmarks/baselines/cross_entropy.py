"""The baselines for an output layer with its loss."""

import importlib.util

from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.gemm.cross_entropy import reference


def _cut_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """With its defaults, under which backward leaves out the tiles of small probabilities."""
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, weight, target, reduction="none")


LINEUPS: dict[str, Lineup] = {
    "linear_cross_entropy_forward": {"Inductor": under_inductor(reference.linear_cross_entropy_forward)}
    | ({"cut-cross-entropy": as_is(_cut_cross_entropy)} if importlib.util.find_spec("cut_cross_entropy") else {})
}
