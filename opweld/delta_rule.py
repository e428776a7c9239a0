"""The gated delta rule, with flash-linear-attention's keywords."""

from typing import TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import Checks, accumulator_dtype

_ops = torch.ops.opweld


class GateOptions(TypedDict, total=False):
    """How `g` and `beta` are made from the raw projections that are passed in their place."""

    use_gate_in_kernel: bool
    A_log: Tensor | None
    dt_bias: Tensor | None
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool


_GATE_OPTIONS = frozenset(GateOptions.__annotations__)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    **gate_options: Unpack[GateOptions],
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences, with gradients. Returns the outputs and the final state or None.

    q and k are [B, T, key heads, K], v is [B, T, heads, V], g and beta are [B, T, heads], and states are
    [sequences, heads, K, V]. `cu_seqlens_cpu` is not needed, since the kernels read `cu_seqlens` on the device.
    """
    gates = _gates("chunk_gated_delta_rule", g, beta, **gate_options)
    settings = (scale, _turned(initial_state, state_v_first), output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    out, state = _ops.chunk_gated_delta_rule(q, k, v, *gates, *settings)
    return out, _turned(state, state_v_first) if output_final_state else None


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    steps: Tensor | None = None,
    **gate_options: Unpack[GateOptions],
) -> tuple[Tensor, Tensor | None]:
    """The same rule token by token, for decoding. It has no gradients.

    With `state_indices` or `steps`, `initial_state` is a pool of states, which is updated in place and returned.
    Sequence b has the state `state_indices[b]`, which takes in only its first `steps[b]` tokens.
    """
    gates = _gates("recurrent_gated_delta_rule", g, beta, **gate_options)
    states = _turned(initial_state, state_v_first)
    if state_indices is None and steps is None:
        settings = (scale, states, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
        out, state = _ops.recurrent_gated_delta_rule(q, k, v, *gates, *settings)
        return out, _turned(state, state_v_first) if output_final_state else None
    checks = Checks("recurrent_gated_delta_rule", q.device)
    if states is None:
        raise checks.refuse("initial_state", None, "the pool of states, given state_indices or steps")
    if cu_seqlens is not None:
        raise checks.refuse("cu_seqlens", "given", "None with state_indices or steps")
    out = _ops.gated_delta_update(q, k, v, *gates, states, state_indices, steps, scale, use_qk_l2norm_in_kernel)
    return out, initial_state


def _gates(op: str, g: Tensor, beta: Tensor, **options: Unpack[GateOptions]) -> tuple[Tensor, Tensor]:
    checks = Checks(op, g.device)
    for name in options:
        if name not in _GATE_OPTIONS:
            raise TypeError(f"opweld.{op} got an unexpected keyword argument {name!r}")
    if options.get("use_gate_in_kernel"):
        A_log, dt_bias = options.get("A_log"), options.get("dt_bias")
        if A_log is None:
            raise checks.refuse("A_log", None, "given with use_gate_in_kernel")
        checks.tensor("A_log", A_log, shape=g.shape[-1:])
        checks.tensor("dt_bias", dt_bias, shape=g.shape[-1:])
        g = g.to(accumulator_dtype(g))
        g = -A_log.to(g.dtype).exp() * F.softplus(g if dt_bias is None else g + dt_bias)
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.to(accumulator_dtype(beta)).sigmoid()
        return g, 2 * beta if options.get("allow_neg_eigval") else beta
    if options.get("allow_neg_eigval"):
        raise checks.refuse("allow_neg_eigval", True, "False without use_beta_sigmoid_in_kernel")
    return g, beta


def _turned(state: Tensor | None, v_first: bool) -> Tensor | None:
    return state.mT if v_first and state is not None else state
