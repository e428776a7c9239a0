"""Kimi delta attention, with flash-linear-attention's keywords. It is the gated delta rule's ops on a wider g."""

import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import Checks, accumulator_dtype
from opweld.functional.delta_rule import chunk_gated_delta_rule, recurrent_gated_delta_rule


def chunk_kda(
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
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    safe_gate: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_size: int = 64,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi delta attention over whole sequences, with gradients, and with flash-linear-attention's keywords.

    It is the gated delta rule with a decay for each key channel, or row of the state: `S = exp(g)[:, None] * S`.
    No decay is too steep, but a chunk takes longer where one averages more than about 1.4 a token. The arguments that
    are not listed here are those of `chunk_gated_delta_rule`.

    Args:
        g: [B, T, heads, K].
        use_gate_in_kernel, A_log, dt_bias: The log decay is `-exp(A_log) * softplus(g + dt_bias)`, computed in torch.
            A_log is [heads] and dt_bias [heads * K], in any shape, and both are zeros by default.
        lower_bound: With `use_gate_in_kernel`, the log decay is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        safe_gate: Accepted and not needed, since the kernels see for themselves how steep the decays are.

    Returns:
        `(out, final state or None)`. The output is shaped as v, in q's dtype.
    """
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        _decays(Checks("chunk_kda", q.device), k, v, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first or transpose_state_layout,
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    state_indices: Tensor | None = None,
    steps: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi delta attention token by token, for a decode step. It has no gradients.

    The gate's arguments are those of `chunk_kda`. The others are those of `recurrent_gated_delta_rule`, so with
    `state_indices` or `steps` it updates a pool of states in place.

    Returns:
        `(out, final state or None)`. The output has v's shape and dtype.
    """
    return recurrent_gated_delta_rule(
        q,
        k,
        v,
        _decays(Checks("fused_recurrent_kda", q.device), k, v, g, use_gate_in_kernel, A_log, dt_bias, lower_bound),
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first or transpose_state_layout,
        state_indices=state_indices,
        steps=steps,
    )


def _decays(
    checks: Checks,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    is_raw: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> Tensor:
    checks.tensor("k", k, shape=("batch", "tokens", "key heads", "key size"))
    checks.tensor("v", v, shape=(*k.shape[:2], "heads", "value size"))
    checks.tensor("g", g, shape=(*v.shape[:3], k.shape[3]))
    if not is_raw:
        return g
    heads, channels = g.shape[2:]
    for name, parameter, count in (("A_log", A_log, heads), ("dt_bias", dt_bias, heads * channels)):
        checks.tensor(name, parameter)
        if parameter is not None and parameter.numel() != count:
            raise checks.refuse(f"the number of elements in {name}", parameter.numel(), str(count))
    g = g.to(accumulator_dtype(g))
    g = g if dt_bias is None else g + dt_bias.reshape(heads, channels)
    rate = 1.0 if A_log is None else A_log.to(g.dtype).exp().reshape(heads, 1)
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
