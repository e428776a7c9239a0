"""The gated delta rule.

q and k are [B, T, key heads, K], v is [B, T, heads, V], and g and beta are [B, T, heads]. A state is [heads, K, V].
With a decay for each key channel, which is Kimi delta attention (KDA), g is [B, T, heads, K].
"""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, Checks, absent, accumulator_dtype, empty
from opweld.fake_impls.slots import check_slots, count_sequences

MAX_KEY_CHANNELS = 256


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
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule over whole sequences, a chunk of tokens at a time."""
    checks = _check_tokens("chunk_gated_delta_rule", q, k, v, g, beta)
    return empty(v), _final_state(checks, k, v, initial_state, output_final_state, cu_seqlens)


def chunk_gated_delta_rule_backward(
    grad: Tensor,
    grad_final_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients of chunk_gated_delta_rule for q, k, v, g, beta and the initial state."""
    checks = _check_tokens("chunk_gated_delta_rule_backward", q, k, v, g, beta)
    checks.tensor("grad", grad, (v.dtype,), v.shape)
    checks.tensor("grad_final_state", grad_final_state, shape=_state_shape(checks, k, v, initial_state, cu_seqlens))
    grad_initial_state = absent(v) if initial_state is None else empty(initial_state)
    return empty(q), empty(k), empty(v), empty(g), empty(beta), grad_initial_state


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
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule token by token, for the few tokens of a decode step."""
    checks = _check_tokens("recurrent_gated_delta_rule", q, k, v, g, beta)
    return empty(v), _final_state(checks, k, v, initial_state, output_final_state, cu_seqlens)


def gated_delta_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    state_indices: Tensor | None = None,
    steps: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The rule on a pool of states in place. A state keeps only its sequence's first `steps` tokens.

    With `cu_seqlens`, an empty sequence leaves its slot alone, and tokens outside the bounds give zeros.
    """
    checks = _check_tokens("gated_delta_update", q, k, v, g, beta)
    batch, _, heads, value_size = v.shape
    slots = check_slots(checks, batch, state_indices, steps, cu_seqlens)
    checks.tensor("states", states, shape=(slots, heads, k.shape[3], value_size))
    checks.writable("states", states)
    return empty(v)


def _check_tokens(op: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Checks:
    checks = Checks(op, q.device)
    checks.tensor("q", q, FLOATS, ("batch", "tokens", "key heads", "key size"))
    checks.tensor("k", k, (q.dtype,), q.shape)
    checks.tensor("v", v, (q.dtype,), (*q.shape[:2], "heads", "value size"))
    checks.tensor("g", g, shape=(*v.shape[:3], q.shape[3]) if g.dim() == 4 else v.shape[:3])
    checks.tensor("beta", beta, shape=v.shape[:3])
    if q.shape[2] == 0 or v.shape[2] % q.shape[2]:
        raise checks.refuse("the number of value heads", v.shape[2], f"a multiple of the {q.shape[2]} key heads")
    checks.between("the key size", q.shape[3], 1, MAX_KEY_CHANNELS)
    return checks


def _state_shape(
    checks: Checks, k: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[int, ...]:
    shape = (count_sequences(checks, k.shape[0], cu_seqlens), v.shape[2], k.shape[3], v.shape[3])
    checks.tensor("initial_state", initial_state, shape=shape)
    return shape


def _final_state(
    checks: Checks, k: Tensor, v: Tensor, initial_state: Tensor | None, wanted: bool, cu_seqlens: Tensor | None
) -> Tensor:
    shape, dtype = _state_shape(checks, k, v, initial_state, cu_seqlens), accumulator_dtype(v)
    return torch.empty(shape if wanted else (0,), dtype=dtype, device=v.device)
