"""The peer of accepting drafts. Inductor fails to compile the reference."""

from opweld.benchmarks.peers.entrants import Lineup, as_is
from opweld.custom_ops.speculation import reference

LINEUPS: dict[str, Lineup] = {"accept_drafts": {"eager": as_is(reference.accept_drafts)}}
