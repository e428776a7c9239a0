"""A gated delta net: its convolution, its gates, and the rule itself with flash-linear-attention's keywords.

That library's releases differ in the order of the parameters after `use_qk_l2norm_in_kernel`, so those are taken by
keyword only.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls import conv, gdn_gating
from opweld.fake_impls.checks import Checks, accumulator_dtype
from opweld.functional.wrapping import autocast, wrap_op

_ops = torch.ops.opweld

causal_conv1d = wrap_op(conv.causal_conv1d)
causal_conv1d_update = wrap_op(conv.causal_conv1d_update)
gdn_gating_proj = wrap_op(gdn_gating.gdn_gating_proj)
gdn_norm_gating_proj = wrap_op(gdn_gating.gdn_norm_gating_proj)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_size: int = 64,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences, with gradients, and with flash-linear-attention's keywords.

    Each head has a state S of [K, V]. A token decays it, `S = exp(g) * S`, writes to it,
    `S = S + outer(k, beta * (v - k @ S))`, and reads it, `out = scale * q @ S`.

    It works on chunks of up to 64 tokens. A NaN or an infinity can spoil all of its chunk in its head, earlier tokens
    included. So can large keys that are not normalised, which make the recurrence overflow.

    Args:
        q, k: [B, T, key heads, K], with K up to 256. Consecutive value heads share a key head.
        v: [B, T, heads, V]. If q, k and v differ in dtype, they are converted to autocast's, or else to one that holds
            them all.
        g, beta: [B, T, heads]; 0 and 1 by default. For a g with a decay for each channel, see `chunk_kda`.
        scale: `K ** -0.5` by default.
        initial_state: [sequences, heads, K, V]. Zeros by default.
        output_final_state: Returns the last state, in float32, instead of None.
        use_qk_l2norm_in_kernel: Normalises q and k first. In float16, the chunked form takes an extra pass over each.
        cu_seqlens: The bounds of sequences that lie end to end in a batch of 1, on the device.
        use_gate_in_kernel, A_log, dt_bias: The log decay is `-exp(A_log) * softplus(g + dt_bias)`, computed in torch.
        use_beta_sigmoid_in_kernel, allow_neg_eigval: The rate is `sigmoid(beta)`, or twice that, computed in torch.
        state_v_first, transpose_state_layout: With either, states are [sequences, heads, V, K]. The final one is then a
            transposed view, which the next call reads in place.
        cp_context, return_intermediate_states: Anything but the default raises `ValueError`.
        cu_seqlens_cpu, chunk_indices, chunk_size, disable_recompute, use_graph, max_num_seqs: Accepted and not needed.
            The kernels choose their own chunks, and a CUDA graph can always capture them.

    Returns:
        `(out, final state or None)`. The output is shaped as v, in q's dtype.
    """
    checks = Checks("chunk_gated_delta_rule", q.device)
    if cp_context is not None:
        raise checks.refuse("cp_context", "given", "None, since there is no context parallelism")
    if return_intermediate_states:
        raise checks.refuse("return_intermediate_states", True, "False, since the chunks' states are not kept")
    # Autocast leaves `F.normalize(q)` in float32 beside a 16-bit v, for the products to convert back.
    operands = _in_one_dtype(checks, q, k, v, follows_autocast=True)
    g = _decays(checks, v, g, use_gate_in_kernel, A_log, dt_bias)
    beta = _rates(checks, v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or transpose_state_layout
    states = _keys_first(checks, initial_state, k, v) if v_first else initial_state
    settings = (scale, states, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    out, state = _ops.chunk_gated_delta_rule(*operands, g, beta, *settings)
    return out.to(q.dtype), _final_state(state, output_final_state, v_first)


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    gk: None = None,
    gv: None = None,
    state_indices: Tensor | None = None,
    steps: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule token by token, for a decode step. It has no gradients.

    The rule and the arguments that are not listed here are those of `chunk_gated_delta_rule`. Autocast has no effect.

    Args:
        state_indices, steps: [B]. With either, `initial_state` is a pool of states, which is updated in place and
            returned. Sequence b has the state `state_indices[b]`, which it must not share. One out of range reads as
            zeros and is not written. The state takes in only the first `steps[b]` tokens, and the output still covers
            all T.
        cu_seqlens: [S + 1], with `state_indices` of [S] and no `steps`, is for a step that mixes decoding and prefill.
            Where T > S, sequences of 32 tokens or more go by chunks. An empty sequence leaves its state alone, and
            tokens outside the bounds give zeros. Without `state_indices`, it is as in the chunked form.
        gk, gv: Anything but None raises `ValueError`, since a head's channels share one decay.

    Returns:
        `(out, final state or None)`. The output has v's shape and dtype.
    """
    checks = Checks("recurrent_gated_delta_rule", q.device)
    if gk is not None or gv is not None:
        raise checks.refuse("gv" if gk is None else "gk", "given", "None, since a head's channels share one decay")
    operands = _in_one_dtype(checks, q, k, v, follows_autocast=False)
    g = _decays(checks, v, g, use_gate_in_kernel, A_log, dt_bias)
    beta = _rates(checks, v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or transpose_state_layout
    states = _keys_first(checks, initial_state, k, v) if v_first else initial_state
    if state_indices is None and steps is None:
        settings = (scale, states, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
        out, state = _ops.recurrent_gated_delta_rule(*operands, g, beta, *settings)
        return out.to(v.dtype), _final_state(state, output_final_state, v_first)
    if states is None:
        raise checks.refuse("initial_state", None, "the pool of states, given state_indices or steps")
    pool = (states, state_indices, steps)
    out = _ops.gated_delta_update(*operands, g, beta, *pool, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    return out.to(v.dtype), initial_state


def _in_one_dtype(checks: Checks, q: Tensor, k: Tensor, v: Tensor, follows_autocast: bool) -> tuple[Tensor, ...]:
    """Operands that differ in dtype get the one that holds them all."""
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    for name, operand in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, operand)
    if follows_autocast:
        q, k, v = autocast(q), autocast(k), autocast(v)
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _decays(
    checks: Checks, v: Tensor, g: Tensor | None, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None
) -> Tensor:
    if not is_raw:
        return v.new_zeros(v.shape[:3]) if g is None else g
    if g is None or A_log is None:
        raise checks.refuse("g" if g is None else "A_log", None, "given with use_gate_in_kernel")
    checks.tensor("g", g, shape=v.shape[:3])
    checks.tensor("A_log", A_log, shape=g.shape[-1:])
    checks.tensor("dt_bias", dt_bias, shape=g.shape[-1:])
    g = g.to(accumulator_dtype(g))
    return -A_log.to(g.dtype).exp() * F.softplus(g if dt_bias is None else g + dt_bias)


def _rates(checks: Checks, v: Tensor, beta: Tensor | None, is_raw: bool, doubled: bool) -> Tensor:
    if doubled and not is_raw:
        raise checks.refuse("allow_neg_eigval", True, "False without use_beta_sigmoid_in_kernel")
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if not is_raw:
        return beta
    beta = beta.to(accumulator_dtype(beta)).sigmoid()
    return 2 * beta if doubled else beta


def _keys_first(checks: Checks, state: Tensor | None, k: Tensor, v: Tensor) -> Tensor | None:
    """The ops check the state too, but would report the shape of this view."""
    checks.tensor("initial_state", state, shape=("sequences", *v.shape[2:], *k.shape[3:]))
    return None if state is None else state.mT


def _final_state(state: Tensor, wanted: bool, v_first: bool) -> Tensor | None:
    if not wanted:
        return None
    return state.mT if v_first else state
