"""Test and benchmark cases of the gated delta rule."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from opweld.custom_ops.linear_attention import varlen_cases
from opweld.custom_ops.linear_attention.delta import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, Exemption, OpCase, Waived, bytes_of, normal


def _sample_tokens(draw: Draw, batch: int, length: int, sizes: tuple[int, int]) -> Arguments:
    (key_heads, heads), normalize = draw.choice((1, 2), (1, 1), (2, 2)), draw.choice(True, True, False)
    key_size, value_size = sizes
    gate_dtype = draw.choice(torch.float32, draw.dtype)
    # The rule diverges on keys much longer than 1.
    q, k = (draw.floats((batch, length, key_heads, key_size), scale=2.0 if normalize else key_size**-0.5) for _ in "qk")
    gate_shape = (batch, length, heads, *draw.choice((), (key_size,)))
    decays = F.logsigmoid(draw.floats(gate_shape, gate_dtype)) * draw.choice(0.02, 1.0, 10.0)
    return {
        "q": q,
        "k": k,
        "v": draw.floats((batch, length, heads, value_size)),
        "g": draw.lay_out(decays),
        "beta": draw.lay_out(draw.floats((batch, length, heads)).sigmoid()),
        "scale": draw.choice(None, 1.0),
        "use_qk_l2norm_in_kernel": normalize,
    }


def _sample_states(draw: Draw, tokens: Arguments, count: int) -> torch.Tensor:
    (heads, value_size), key_size = tokens["v"].shape[2:], tokens["k"].shape[3]
    return draw.floats((count, heads, key_size, value_size), draw.choice(torch.float32, torch.float32, draw.dtype))


def _sample_sequences(lengths: tuple[int, ...], sizes: tuple[tuple[int, int], ...], draw: Draw) -> Arguments:
    is_packed, length = draw.choice(False, False, True), draw.choice(*lengths)
    count = batch = 1 if is_packed else draw.choice(1, 2)
    arguments = _sample_tokens(draw, batch, length, draw.choice(*sizes))
    if is_packed:
        count = draw.integer(1, 3)
        boundaries = draw.integers((count + 1,), 0, length)
        boundaries[0], boundaries[-1] = draw.choice(0, 0, length // 2), draw.choice(length, length, length // 2)
        arguments["cu_seqlens"] = draw.lay_out(boundaries.sort().values)
    initial_state = _sample_states(draw, arguments, count) if draw.choice(True, False) else None
    return arguments | {"initial_state": initial_state, "output_final_state": draw.choice(True, False)}


_STEP_LENGTHS, _STEP_SIZES = (1, 4, 0), ((128, 32), (24, 20), (200, 1))
_CHUNK_LENGTHS, _CHUNK_SIZES = (70, 130, 64, 1, 0), ((64, 64), (128, 128), (20, 7), (200, 40))


def _sample_varlen_update(draw: Draw) -> Arguments:
    lengths = draw.choice((1, 66, 0, 2), (1, 1, 0), (32, 1, 33), (3,), ())
    length, step = varlen_cases.sample_step(draw, lengths, slots := 4)
    if draw.choice(False, False, True):
        step["state_indices"], slots = None, len(lengths)
    arguments = _sample_tokens(draw, 1, length, draw.choice(*_CHUNK_SIZES))
    return arguments | step | {"states": _sample_states(draw, arguments, slots)}


def _sample_update(draw: Draw) -> Arguments:
    if draw.choice(False, True):
        return _sample_varlen_update(draw)
    batch, length = draw.choice(1, 3), draw.choice(*_STEP_LENGTHS)
    arguments = _sample_tokens(draw, batch, length, draw.choice(*_STEP_SIZES))
    if draw.choice(True, False):
        arguments["steps"] = draw.integers((batch,), -1, length + 1)
    if draw.choice(True, False):
        return arguments | {"states": _sample_states(draw, arguments, batch)}
    # Sequences must not share a slot. Some of these lie outside the pool.
    indices = 2 * draw.integers((batch,), 0, 99).argsort() + draw.integer(-1, 1)
    return arguments | {"states": _sample_states(draw, arguments, 5), "state_indices": draw.lay_out(indices)}


def _tokens(device: torch.device, batch: int, length: int, key_heads: int = 32, heads: int = 32) -> Arguments:
    gate = partial(normal, device, batch, length, heads)
    return {
        "q": normal(device, batch, length, key_heads, 128),
        "k": normal(device, batch, length, key_heads, 128),
        "v": normal(device, batch, length, heads, 128),
        "g": F.logsigmoid(gate().float()) / 16,
        "beta": gate().sigmoid(),
        "use_qk_l2norm_in_kernel": True,
    }


def _prefill(device: torch.device, batch: int, length: int, **heads: int) -> Arguments:
    return _tokens(device, batch, length, **heads) | {"output_final_state": True}


def _kda(workload: Callable[[torch.device], Arguments], device: torch.device, steepness: float = 1 / 16) -> Arguments:
    arguments = workload(device)
    return arguments | {"g": F.logsigmoid(normal(device, *arguments["g"].shape, 128).float()) * steepness}


def _varlen(device: torch.device) -> Arguments:
    lengths = torch.tensor([0, 3000, 100, 1500, 7, 2585, 1000], device=device)
    return _prefill(device, 1, 8192) | {"cu_seqlens": lengths.cumsum(0)}


def _step(device: torch.device, batch: int) -> Arguments:
    return _prefill(device, batch, 1) | {"initial_state": normal(device, batch, 32, 128, 128).float()}


def _update(device: torch.device) -> Arguments:
    pool = {"states": normal(device, 64, 32, 128, 128).float(), "state_indices": torch.randperm(64, device=device)}
    return _tokens(device, 64, 1) | pool


def _varlen_update(lengths: list[int], device: torch.device) -> Arguments:
    pool = {"states": normal(device, len(lengths), 32, 128, 128).float()}
    return _tokens(device, 1, sum(lengths), key_heads=16) | pool | varlen_cases.step_of(device, lengths)


def _update_cost(arguments: Arguments) -> Cost:
    return Cost(bytes_of(*arguments.values(), arguments["v"], arguments["states"]), 0)


_NAN_SPREADS = Exemption(
    Waived.CONTAINMENT,
    ".*",
    "The triangular products hand a NaN to a whole chunk, and to other tokens than the reference's do.",
)

CASES = (
    OpCase.of(
        ops.chunk_gated_delta_rule,
        partial(_sample_sequences, _CHUNK_LENGTHS, _CHUNK_SIZES),
        {
            "t8192-h32": partial(_prefill, batch=1, length=8192),
            "b8-t1024-h16x48": partial(_prefill, batch=8, length=1024, key_heads=16, heads=48),
            "packed-t8192-h32": _varlen,
            "kda-t8192-h32": partial(_kda, partial(_prefill, batch=1, length=8192)),
            # A decay of 3 a token, in every channel, takes several levels.
            "kda-steep-t8192-h32": partial(_kda, partial(_prefill, batch=1, length=8192), steepness=4.0),
            "kda-packed-t8192-h32": partial(_kda, _varlen),
        },
        differentiable=ops.DIFFERENTIABLE,
        exemptions=(_NAN_SPREADS,),
    ),
    OpCase.of(
        ops.recurrent_gated_delta_rule,
        partial(_sample_sequences, _STEP_LENGTHS, _STEP_SIZES),
        {
            "b64": partial(_step, batch=64),
            "b1": partial(_step, batch=1),
            "kda-b64": partial(_kda, partial(_step, batch=64)),
        },
    ),
    OpCase.of(
        ops.gated_delta_update,
        _sample_update,
        {"b64": _update} | {name: partial(_varlen_update, lengths) for name, lengths in varlen_cases.WORKLOADS.items()},
        measure=_update_cost,
        exemptions=(_NAN_SPREADS,),
    ),
)
