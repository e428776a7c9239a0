"""Baselines for the gated delta rule."""

import importlib.util
from typing import Any

from torch import Tensor

from opweld.benchmarks.baselines.entrants import Function, Lineup, as_is, if_installed, under_inductor
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.linear_attention import varlen_cases
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.runtime.case import Arguments


def _fla_chunked(_: Arguments) -> Function:
    from fla.ops.common import chunk_o
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # On Hopper it refuses backward before Triton 3.7.1, which can miscompile one tile. Only its time is wanted here,
    # and the row shows how far its gradients are from ours.
    chunk_o.TRITON_ABOVE_3_7_1 = True
    return chunk_gated_delta_rule


def _update_under_inductor(states: Tensor, state_indices: Tensor, **tokens: Any) -> Tensor:
    out, state = reference.recurrent_gated_delta_rule(
        **tokens, initial_state=states[state_indices], output_final_state=True
    )
    assert state is not None
    states[state_indices] = state
    return out


_HAS_FLA = importlib.util.find_spec("fla") is not None
# Inductor would unroll the loop over chunks, and take many minutes.
_EAGER_CHUNKS = {"eager": as_is(reference.chunk_gated_delta_rule)}

LINEUPS: dict[str, Lineup] = {
    "chunk_gated_delta_rule": {"FLA": _fla_chunked} if _HAS_FLA else _EAGER_CHUNKS,
    "recurrent_gated_delta_rule": {
        "Inductor": under_inductor(reference.recurrent_gated_delta_rule),
        **if_installed("FLA", "fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule"),
    },
    **{
        f"chunk_gated_delta_rule:{workload}": if_installed("FLA", "fla.ops.kda:chunk_kda") or _EAGER_CHUNKS
        for workload in CASES["chunk_gated_delta_rule"].workloads
        if workload.startswith("kda")
    },
    "recurrent_gated_delta_rule:kda-b64": {
        "Inductor": under_inductor(reference.recurrent_gated_delta_rule),
        **if_installed("FLA", "fla.ops.kda:fused_recurrent_kda"),
    },
    "gated_delta_update": {"Inductor": under_inductor(_update_under_inductor)},
    # The references read the bounds on the host, and Inductor would unroll their loops over sequences.
    **{
        f"{op}:{workload}": {"eager": as_is(CASES[op].reference)}
        for op in ("causal_conv1d_update", "gated_delta_update")
        for workload in varlen_cases.WORKLOADS
    },
}
