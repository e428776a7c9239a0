"""Who each op is timed against: its reference under Inductor, unless its family's module names better peers."""

from opweld.benchmarks.peers import (
    attention,
    block_sparse,
    cache,
    compressor,
    delta,
    indexer,
    linear,
    moe,
    norm,
    quantized,
    sparse,
    speculation,
    typhoon,
)
from opweld.benchmarks.peers.entrants import OURS, Lineup, as_is, under_inductor
from opweld.custom_ops.cases import CASES

_FAMILIES = (
    attention,
    block_sparse,
    cache,
    compressor,
    delta,
    indexer,
    linear,
    moe,
    norm,
    quantized,
    sparse,
    speculation,
    typhoon,
)
# By "op:workload", or else by "op".
LINEUPS: dict[str, Lineup] = {name: lineup for family in _FAMILIES for name, lineup in family.LINEUPS.items()}


def lineup_of(op_name: str, workload: str) -> Lineup:
    """opweld first, and then its peers."""
    case = CASES[op_name]
    named = LINEUPS.get(f"{op_name}:{workload}") or LINEUPS.get(op_name)
    return {OURS: as_is(case.op)} | (named or {"Inductor": under_inductor(case.reference)})
