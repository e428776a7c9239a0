"""The gated delta rule in plain torch. For each token and head:

    S = exp(g) * S
    S = S + outer(k, beta * (v - k @ S))
    out = scale * q @ S

g is one number, or a column with one for each key channel, which is Kimi delta attention (KDA).

The recurrent form computes in float32. The chunked one multiplies matrices in the inputs' dtype, as attention does.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.linear_attention.varlen import each_sequence
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.checks import accumulator_dtype

L2_EPS = 1e-6
# Its exponential is 0 in float32. A sum of steeper decays would round the gentle ones away, or be -inf.
STEEPEST_DECAY = -128.0
_CHUNK_SIZE = 64
# An update takes varlen sequences of this many tokens or more by chunks, if the tokens outnumber the sequences.
LONG_SEQUENCE = 32

Scan = Callable[..., tuple[Tensor, Tensor]]
"""Takes q, k, v, g and beta with heads before tokens, and a state. Returns the outputs and the last state."""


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
) -> tuple[Tensor, Tensor | None]:
    tokens = _by_head(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    out, state = _each_sequence(partial(_by_chunks, dtype=v.dtype), tokens, initial_state, cu_seqlens)
    return out.to(v.dtype), state if output_final_state else None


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
) -> tuple[Tensor | None, ...]:
    def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> object:
        return chunk_gated_delta_rule(q, k, v, g, beta, scale, state, True, use_qk_l2norm_in_kernel, cu_seqlens)

    return reference_gradients(forward, (q, k, v, g, beta, initial_state), (grad, grad_final_state))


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
) -> tuple[Tensor, Tensor | None]:
    tokens = _by_head(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    out, state = _each_sequence(_by_tokens, tokens, initial_state, cu_seqlens)
    return out.to(v.dtype), state if output_final_state else None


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
    tokens = _by_head(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    if cu_seqlens is None:
        slots = torch.arange(len(v), device=v.device) if state_indices is None else state_indices
        return _in_pool(partial(_by_tokens, steps=steps), tokens, states, slots).to(v.dtype)
    out, T = v.new_zeros(v.shape), v.shape[1]
    for own, slot in each_sequence(cu_seqlens, state_indices, T):
        is_chunked = own.stop - own.start >= LONG_SEQUENCE and len(cu_seqlens) - 1 < T
        scan: Scan = partial(_by_chunks, dtype=v.dtype) if is_chunked else _by_tokens
        out[:, own] = _in_pool(scan, [x[:, :, own] for x in tokens], states, slot)
    return out


def _in_pool(scan: Scan, tokens: list[Tensor], states: Tensor, slots: Tensor) -> Tensor:
    in_pool = (slots >= 0) & (slots < len(states))
    initial = tokens[0].new_zeros(len(slots), *states.shape[1:])
    initial[in_pool] = states[slots[in_pool]].to(initial.dtype)
    out, state = scan(*tokens, initial)
    states[slots[in_pool]] = state[in_pool].to(states.dtype)
    return out.transpose(1, 2)


def _by_head(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, use_l2norm: bool
) -> list[Tensor]:
    q, k, v, g, beta = (x.to(accumulator_dtype(v)).transpose(1, 2) for x in (q, k, v, g, beta))
    if use_l2norm:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS) for x in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    return [q, k, v, g if g.dim() == 4 else g[..., None], beta]


def _each_sequence(
    scan: Scan, tokens: list[Tensor], initial_state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A token outside every varlen sequence has an output of zero."""
    _, k, v, _, _ = tokens
    count = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
    zeros = v.new_zeros(count, v.shape[1], k.shape[3], v.shape[3])
    initial = zeros if initial_state is None else initial_state.to(v.dtype)
    if cu_seqlens is None:
        out, final = scan(*tokens, initial)
        return out.transpose(1, 2), final
    out, final = torch.zeros_like(v), initial.clone()
    for index, (bos, eos) in enumerate(itertools.pairwise(cu_seqlens.clamp(0, v.shape[2]).tolist())):
        own = slice(index, index + 1)
        out[:, :, bos:eos], final[own] = scan(*(x[:, :, bos:eos] for x in tokens), initial[own])
    return out.transpose(1, 2), final


def _by_tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, steps: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out, kept = torch.zeros_like(v), state
    for token in range(v.shape[2]):
        key = k[:, :, token, :, None]
        state = state * g[:, :, token, :, None].exp()
        v_new = beta[:, :, token, None] * (v[:, :, token] - (state * key).sum(2))
        state = state + key * v_new[:, :, None]
        out[:, :, token] = (state * q[:, :, token, :, None]).sum(2)
        kept = state if steps is None else torch.where((token < steps)[:, None, None, None], state, kept)
    return out, kept


def _by_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(dtype) @ right.to(dtype)).to(v.dtype)

    def decayed_product(left: Tensor, decays: Tensor, right: Tensor) -> Tensor:
        """A decay that the channels share is applied to the sums, and spares `left` a rounding."""
        return decays * product(left, right) if decays.shape[3] == 1 else product(decays * left, right)

    def pairs(left: Tensor, decays: Tensor, keys: Tensor) -> Tensor:
        if decays.shape[2] == 1:
            return decays[:, :, 0] * product(left, keys.mT)
        return (left.mT[..., None] * decays * keys.mT[..., None, :]).sum(2).to(dtype).to(v.dtype)

    outs = []
    chunks = (x.split(_CHUNK_SIZE, dim=2) for x in (q, k, v, g.clamp(min=STEEPEST_DECAY), beta[..., None]))
    for b_q, b_k, b_v, b_g, b_beta in zip(*chunks, strict=True):
        g_cumsum, g_last = b_g.cumsum(2), b_g.sum(2, keepdim=True)
        decays = (g_cumsum.mT[..., None] - g_cumsum.mT[..., None, :]).tril().exp().tril()
        # Each token's new value depends on the earlier ones, which makes a triangular system.
        system = (b_beta * pairs(b_k, decays, b_k)).tril(-1)
        errors = b_beta * (b_v - decayed_product(b_k, g_cumsum.exp(), state))
        identity = torch.ones_like(b_beta[..., 0]).diag_embed()
        v_new = product(torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True), errors)
        outs.append(decayed_product(b_q, g_cumsum.exp(), state) + product(pairs(b_q, decays, b_k), v_new))
        lasting = (g_last - g_cumsum).exp()
        keys, values = (b_k, lasting * v_new) if g.shape[3] == 1 else (lasting * b_k, v_new)
        state = g_last.mT.exp() * state + product(keys.mT, values)
    return torch.cat(outs, dim=2), state
