"""Baselines for MLA after a shared prefix: the op held to each of its two forms, and its reference."""

from collections.abc import Sequence

import torch

from opweld.benchmarks.baselines.entrants import Entrant, Lineup, as_is, under_inductor
from opweld.custom_ops.attention.typhoon import reference
from opweld.custom_ops.attention.typhoon.cases import EXPANDED, LATENT


def _without(names: Sequence[str]) -> Entrant:
    return as_is(lambda **arguments: torch.ops.opweld.typhoon_mla(**arguments | dict.fromkeys(names)))


_BASELINES: Lineup = {"latent only": _without(EXPANDED), "Inductor": under_inductor(reference.typhoon_mla)}

LINEUPS: dict[str, Lineup] = {
    "typhoon_mla": _BASELINES,
    # At this batch size the op itself takes the latent form.
    "typhoon_mla:batch-16": {"expanded prefix": _without(LATENT), "Inductor": _BASELINES["Inductor"]},
    "paged_mla": {
        "latent only": as_is(
            lambda **arguments: torch.ops.opweld.paged_mla(**arguments | {"max_expanded": 0, "prefix_pages": 0})
        )
    },
}
