"""Test and benchmark cases of Mamba-2's ops."""

from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.linear_attention import varlen_cases
from opweld.custom_ops.linear_attention.ssm import ops
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, Exemption, OpCase, Waived, bytes_of, normal

# Of a head, and of its state.
_SIZES = ((64, 128), (20, 7), (80, 128), (24, 200), (64, 64))


def _sample_steps(draw: Draw, shape: tuple[int, ...], bias_shape: tuple[int, ...]) -> Arguments:
    """Without a softplus, time steps must come positive, or the state would grow without bound."""
    dt, softplus = draw.floats(shape, draw.choice(draw.dtype, torch.float32)), draw.choice(True, True, False)
    bias = draw.floats(bias_shape, draw.choice(draw.dtype, torch.float32)) if draw.choice(True, False) else None
    if not softplus:
        dt, bias = draw.lay_out(dt.abs()), None if bias is None else draw.lay_out(bias.abs())
    return {"dt": dt, "dt_bias": bias, "dt_softplus": softplus}


def _sample_decays(draw: Draw, shape: tuple[int, ...]) -> Tensor:
    return draw.lay_out(-draw.floats(shape, torch.float32).abs() * draw.choice(0.02, 1.0, 10.0))


def _sample_tokens(draw: Draw, batch: int, length: int) -> Arguments:
    # The longest sequences have several segments, and few heads, for the interpreter's sake.
    groups, heads = (1, 1) if length > 200 else draw.choice((1, 2), (1, 1), (2, 2), (2, 4))
    head_size, state_size = draw.choice(*_SIZES[: 2 if length > 200 else None])
    dt_min, dt_max = draw.choice((0.0, None), (0.0, None), (0.25, 1.5))
    return {
        "x": draw.floats((batch, length, heads, head_size)),
        **_sample_steps(draw, (batch, length, heads), (heads,)),
        "A": _sample_decays(draw, (heads,)),
        **{name: draw.floats((batch, length, groups, state_size), scale=state_size**-0.25) for name in "BC"},
        "D": draw.floats((heads,), draw.choice(draw.dtype, torch.float32)) if draw.choice(True, False) else None,
        "dt_min": dt_min,
        "dt_max": dt_max,
    }


def _sample_states(draw: Draw, tokens: Arguments, count: int) -> Tensor:
    shape = (count, *tokens["x"].shape[-2:], tokens["B"].shape[-1])
    return draw.floats(shape, draw.choice(torch.float32, torch.float32, draw.dtype))


def _sample_scan(draw: Draw) -> Arguments:
    packing, length = draw.choice(None, None, "cu_seqlens", "seq_idx"), draw.choice(70, 130, 64, 1, 0, 300)
    count = batch = 1 if packing == "cu_seqlens" else draw.choice(1, 2)
    arguments = _sample_tokens(draw, batch, length)
    if packing == "cu_seqlens":
        count = draw.integer(1, 3)
        bounds = draw.integers((count + 1,), 0, length)
        bounds[0], bounds[-1] = draw.choice(0, 0, length // 2), draw.choice(length, length, length // 2)
        arguments["cu_seqlens"] = draw.lay_out(bounds.sort().values)
    elif packing == "seq_idx":
        arguments["seq_idx"] = draw.lay_out(draw.integers((batch, length), 0, 2).sort().values)
    initial_states = _sample_states(draw, arguments, count) if draw.choice(True, False) else None
    return arguments | {"initial_states": initial_states, "return_final_states": draw.choice(True, False)}


def _sample_varlen_update(draw: Draw) -> Arguments:
    lengths = draw.choice((1, 66, 0, 2), (1, 1, 0), (32, 1, 33), (3,), (), (290, 1))
    length, step = varlen_cases.sample_step(draw, lengths, slots := 4)
    if draw.choice(False, False, True):
        step["state_indices"], slots = None, len(lengths)
    arguments = _sample_tokens(draw, 1, length)
    return arguments | step | {"states": _sample_states(draw, arguments, slots)}


def _sample_update(draw: Draw) -> Arguments:
    batch, (groups, heads) = draw.choice(1, 3), draw.choice((1, 3), (2, 4))
    head_size, state_size = draw.choice(*_SIZES)
    shape = (batch, heads, head_size)
    # Mamba-2 has one step and one decay for each head.
    channels, entries = draw.choice((1, 1), (head_size, state_size))
    arguments = {"x": draw.floats(shape)} | _sample_steps(draw, (batch, heads, channels), (heads, channels))
    arguments |= {
        "A": _sample_decays(draw, (heads, channels, entries)),
        **{name: draw.floats((batch, groups, state_size)) for name in "BC"},
        "D": draw.floats(shape[1:]) if draw.choice(True, False) else None,
        "z": draw.floats(shape) if draw.choice(False, True) else None,
    }
    if draw.choice(True, False):
        return arguments | {"state": _sample_states(draw, arguments, batch)}
    # Sequences must not share a slot. Some of these lie outside the pool.
    indices = 2 * draw.integers((batch,), 0, 99).argsort() + draw.integer(-1, 1)
    return arguments | {"state": _sample_states(draw, arguments, 5), "state_batch_indices": draw.lay_out(indices)}


def _tokens(
    device: torch.device, batch: int, length: int, heads: int = 64, groups: int = 1, state_size: int = 128
) -> Arguments:
    """By default, a layer of Granite 4.0-H Micro."""
    return {
        "x": normal(device, batch, length, heads, 64),
        "dt": normal(device, batch, length, heads),
        "A": -torch.linspace(1, 16, heads, device=device),
        **{name: normal(device, batch, length, groups, state_size, scale=state_size**-0.25) for name in "BC"},
        "D": normal(device, heads),
        "dt_bias": normal(device, heads) - 4,
        "dt_softplus": True,
    }


def _prefill(device: torch.device, batch: int, length: int, **sizes: int) -> Arguments:
    return _tokens(device, batch, length, **sizes) | {"return_final_states": True}


def _packed(device: torch.device) -> Arguments:
    lengths = torch.tensor([0, 3000, 100, 1500, 7, 2585, 1000], device=device)
    return _prefill(device, 1, 8192) | {"cu_seqlens": lengths.cumsum(0)}


def _varlen_update(lengths: list[int], device: torch.device) -> Arguments:
    pool = {"states": normal(device, len(lengths), 64, 64, 128).float()}
    return _tokens(device, 1, sum(lengths)) | pool | varlen_cases.step_of(device, lengths)


def _update(device: torch.device, batch: int) -> Arguments:
    tokens = _tokens(device, batch, 1)
    return tokens | {
        **{name: tokens[name][:, 0] for name in "xBC"},
        **{name: tokens[name][:, None] for name in ("D", "dt_bias")},
        "dt": tokens["dt"].mT,
        "A": tokens["A"][:, None, None],
        "state": normal(device, batch, 64, 64, 128).float(),
    }


def _update_cost(pool: str, arguments: Arguments) -> Cost:
    """The pool is read and written. The time steps and the heads' parameters hardly count."""
    return Cost(bytes_of(*(arguments[name] for name in ("x", "x", "B", "C", pool, pool))), 0)


_NAN_SPREADS = Exemption(
    Waived.CONTAINMENT,
    ".*",
    "The triangular products hand a NaN to a whole chunk, and to other tokens than the reference's do.",
)

CASES = (
    OpCase.of(
        ops.ssm_chunk_scan,
        _sample_scan,
        {
            "t8192-h64": partial(_prefill, batch=1, length=8192),
            "b4-t2048-h128-g8": partial(_prefill, batch=4, length=2048, heads=128, groups=8),
            "t8192-h48-n256": partial(_prefill, batch=1, length=8192, heads=48, state_size=256),
            "packed-t8192-h64": _packed,
        },
        differentiable=ops.DIFFERENTIABLE,
        exemptions=(_NAN_SPREADS,),
    ),
    OpCase.of(
        ops.ssm_varlen_update,
        _sample_varlen_update,
        {name: partial(_varlen_update, lengths) for name, lengths in varlen_cases.WORKLOADS.items()},
        measure=partial(_update_cost, "states"),
        exemptions=(_NAN_SPREADS,),
    ),
    OpCase.of(
        ops.selective_state_update,
        _sample_update,
        {"b64": partial(_update, batch=64), "b1": partial(_update, batch=1)},
        measure=partial(_update_cost, "state"),
    ),
)
