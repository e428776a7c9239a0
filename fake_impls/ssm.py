"""The selective state-space layer of Mamba-2.

x is [batch, T, heads, P], dt is [batch, T, heads], and B and C are [batch, T, groups, N]. A, D and dt_bias have one
entry for each head. A state is [heads, P, N].
"""

from collections.abc import Sequence

from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, absent, accumulator_dtype, broadcasts, empty
from opweld.fake_impls.slots import check_slots, count_sequences

MAX_STATE_SIZE = 256


def ssm_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    return_final_states: bool = False,
) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan over whole sequences, a chunk of tokens at a time."""
    checks = _check_tokens("ssm_chunk_scan", x, dt, A, B, C, D, dt_bias)
    shape = _check_sequences(checks, x, B, initial_states, seq_idx, cu_seqlens)
    return empty(x), empty(x, shape if return_final_states else (0,), accumulator_dtype(x))


def ssm_chunk_scan_backward(
    grad: Tensor,
    grad_final_states: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients of ssm_chunk_scan for x, dt, A, B, C, D, dt_bias and the initial states."""
    checks = _check_tokens("ssm_chunk_scan_backward", x, dt, A, B, C, D, dt_bias)
    checks.tensor("grad", grad, (x.dtype,), x.shape)
    shape = _check_sequences(checks, x, B, initial_states, seq_idx, cu_seqlens)
    checks.tensor("grad_final_states", grad_final_states, shape=shape)
    dD, dbias, dh0 = (absent(x) if given is None else empty(given) for given in (D, dt_bias, initial_states))
    return empty(x), empty(dt), empty(A), empty(B), empty(C), dD, dbias, dh0


def ssm_varlen_update(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor | None = None,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> Tensor:
    """Mamba-2's scan on a pool of states in place, for a step that mixes decoding and prefill.

    An empty sequence leaves its slot alone, and tokens outside the bounds give zeros. A sequence of one token is a
    decode step, whose dt has no limits, as in `selective_state_update`.
    """
    checks = _check_tokens("ssm_varlen_update", x, dt, A, B, C, D, dt_bias)
    slots = check_slots(checks, x.shape[0], state_indices, None, cu_seqlens)
    checks.tensor("states", states, shape=(slots, *x.shape[2:], B.shape[3]))
    checks.writable("states", states)
    return empty(x)


def selective_state_update(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token of each sequence, on a pool of states in place. Each entry of a state may have a decay of its own."""
    checks = Checks("selective_state_update", x.device)
    checks.tensor("x", x, FLOATS, ("batch", "heads", "head size"))
    checks.tensor("B", B, shape=(x.shape[0], "groups", "state size"))
    checks.tensor("C", C, shape=B.shape)
    _check_sizes(checks, x, B)
    state_shape = (*x.shape[1:], B.shape[2])
    checks.tensor("z", z, shape=x.shape)
    _check_broadcast(checks, "dt", dt, x.shape)
    _check_broadcast(checks, "A", A, state_shape)
    _check_broadcast(checks, "D", D, x.shape[1:])
    _check_broadcast(checks, "dt_bias", dt_bias, x.shape[1:])
    checks.tensor("state_batch_indices", state_batch_indices, INDICES, x.shape[:1])
    checks.tensor("state", state, shape=(x.shape[0] if state_batch_indices is None else "slots", *state_shape))
    checks.writable("state", state)
    return empty(x)


def _check_broadcast(checks: Checks, name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    checks.tensor(name, tensor)
    if tensor is not None and not (tensor.dim() == len(shape) and broadcasts(tensor.shape, shape)):
        raise checks.refuse(name, f"of shape {list(tensor.shape)}", f"of shape {list(shape)}, or have sizes of 1")


def _check_tokens(
    op: str, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, dt_bias: Tensor | None
) -> Checks:
    checks = Checks(op, x.device)
    checks.tensor("x", x, FLOATS, ("batch", "tokens", "heads", "head size"))
    checks.tensor("dt", dt, shape=x.shape[:3])
    checks.tensor("B", B, (x.dtype,), (*x.shape[:2], "groups", "state size"))
    checks.tensor("C", C, (x.dtype,), B.shape)
    for name, tensor in (("A", A), ("D", D), ("dt_bias", dt_bias)):
        checks.tensor(name, tensor, shape=x.shape[2:3])
    _check_sizes(checks, x, B)
    return checks


def _check_sizes(checks: Checks, x: Tensor, B: Tensor) -> None:
    heads, groups = x.shape[-2], B.shape[-2]
    if groups == 0 or heads == 0 or heads % groups:
        raise checks.refuse("the number of heads", heads, f"a positive multiple of the {groups} groups")
    checks.between("the state size", B.shape[-1], 1, MAX_STATE_SIZE)


def _check_sequences(
    checks: Checks,
    x: Tensor,
    B: Tensor,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[int, ...]:
    """Returns the shape of their states."""
    checks.tensor("seq_idx", seq_idx, INDICES, x.shape[:2])
    shape = (count_sequences(checks, x.shape[0], cu_seqlens), *x.shape[2:], B.shape[3])
    checks.tensor("initial_states", initial_states, shape=shape)
    return shape
