"""Baselines for packing: the same steps in torch ops, which can either scatter the tokens or gather the rows."""

from typing import Any

from torch import Tensor

from opweld.benchmarks.baselines.entrants import OURS, Entrant, Function, Lineup, as_is, under_inductor
from opweld.custom_ops.moe.dispatch import ops, reference
from opweld.custom_ops.runtime.case import Arguments


def _scattering(x: Tensor, zero_padding: bool, **routing: Any) -> tuple[Tensor, ...]:
    routes, slots, counts = reference.plan(**routing)
    return reference.scatter(x[:, None], slots, x.new_empty(routes.shape[0] + 1, x.shape[1])), routes, slots, counts


def _gathering(x: Tensor, zero_padding: bool, **routing: Any) -> tuple[Tensor, ...]:
    routes, slots, counts = reference.plan(**routing)
    return x[routes[:, -1].long()], routes, slots, counts


def _without_padding(entrant: Entrant) -> Entrant:
    """Contenders are compared on the first arguments, and need not agree on the rows that no token fills."""

    def enter(first: Arguments) -> Function:
        pack, filled = entrant(first), int(ops.moe_pack.overload(**first)[-1].sum())

        def trimmed(**arguments: Tensor) -> tuple[Tensor, ...]:
            rows, *rest = pack(**arguments)
            return rows[:filled], *rest

        return trimmed

    return enter


_PACKERS = {
    OURS: as_is(ops.moe_pack.overload),
    "Inductor, scatter": under_inductor(_scattering),
    "Inductor, gather": under_inductor(_gathering),
}
LINEUPS: dict[str, Lineup] = {"moe_pack": {name: _without_padding(entrant) for name, entrant in _PACKERS.items()}}
