"""Who each op is timed against: its reference under Inductor, unless its family's module names better baselines."""

import importlib
import pkgutil

from opweld.benchmarks.baselines.entrants import OURS, Lineup, as_is, under_inductor
from opweld.custom_ops.cases import CASES

_MODULES = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
# By "op:workload", or else by "op".
LINEUPS: dict[str, Lineup] = {
    name: lineup for module in _MODULES for name, lineup in getattr(module, "LINEUPS", {}).items()
}


def lineup_of(op_name: str, workload: str) -> Lineup:
    """opweld first, and then its baselines."""
    case = CASES[op_name]
    named = LINEUPS.get(f"{op_name}:{workload}") or LINEUPS.get(op_name)
    return {OURS: as_is(case.op)} | (named or {"Inductor": under_inductor(case.reference)})
