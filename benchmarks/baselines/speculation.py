"""The baseline for accepting drafts. Inductor fails to compile the reference."""

from opweld.benchmarks.baselines.entrants import Lineup, as_is
from opweld.custom_ops.sampling.speculation import reference

LINEUPS: dict[str, Lineup] = {"accept_drafts": {"eager": as_is(reference.accept_drafts)}}
