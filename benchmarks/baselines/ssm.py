"""Baselines for Mamba-2's ops."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Function, Lineup, as_is, under_inductor
from opweld.custom_ops.linear_attention.ssm import reference
from opweld.custom_ops.runtime.case import Arguments


def _as_gated_attention(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    """q, k, v and the log decays. FLA's scan has no groups."""
    dt, heads = F.softplus(dt.float() + dt_bias), x.shape[2]
    q, k = (each.repeat_interleave(heads // each.shape[2], 2) for each in (C, B))
    return q, k, (x * dt[..., None]).to(x.dtype), dt * A


def _with_skip(y: Tensor, x: Tensor, D: Tensor) -> Tensor:
    return y + D[:, None] * x


def _fla(_: Arguments) -> Function:
    """The layer is FLA's simple gated linear attention. Inductor fuses the steps before it and after it."""
    from fla.ops.common import chunk_o
    from fla.ops.simple_gla import chunk_simple_gla

    chunk_o.TRITON_ABOVE_3_7_1 = True  # as for the delta rule
    before, after = (torch.compile(step, dynamic=False) for step in (_as_gated_attention, _with_skip))

    def scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor, **rest: Any) -> Any:
        operands = before(x, dt, A, B, C, dt_bias)
        y, states = chunk_simple_gla(*operands, scale=1.0, output_final_state=True, cu_seqlens=rest.get("cu_seqlens"))
        return after(y, x, D), states.mT

    return scan


def _step(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor, **rest: Any) -> Tensor:
    """The reference picks slots by a mask, which Inductor cannot."""
    y, final = reference.one_token(x, F.softplus(dt.float() + rest["dt_bias"]), A, B, C, rest["D"], state)
    state.copy_(final)
    return y.to(x.dtype)


LINEUPS: dict[str, Lineup] = {
    # Inductor would unroll the references' loops over chunks and over sequences.
    "ssm_chunk_scan": {"FLA": _fla} if importlib.util.find_spec("fla") else {"eager": as_is(reference.ssm_chunk_scan)},
    "ssm_varlen_update": {"eager": as_is(reference.ssm_varlen_update)},
    "selective_state_update": {"Inductor": under_inductor(_step)},
}
