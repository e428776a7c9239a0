"""Baselines for the compressor."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.attention.compressor import reference


def _products_alone(x: Tensor, wkv: Tensor, wgate: Tensor, **_: Any) -> None:
    linear(x, wkv)
    linear(x, wgate)


LINEUPS: dict[str, Lineup] = {
    "compressor": {"Inductor": under_inductor(reference.compressor), "its two GEMMs alone": as_is(_products_alone)}
}
