"""The baselines for drawing tokens. Like transformers' top-p, the references sort each row."""

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.sampling.tokens import reference

_ARGMAX: Lineup = {"argmax": as_is(lambda logits, **_: logits.argmax(1))}

LINEUPS: dict[str, Lineup] = {
    "sample_tokens": {"eager": as_is(reference.sample_tokens), "Inductor": under_inductor(reference.sample_tokens)},
    "sample_tokens:greedy-b1": _ARGMAX,
    "sample_tokens:greedy-b256": _ARGMAX,
}
