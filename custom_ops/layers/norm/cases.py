"""Test and benchmark cases of the norms."""

from collections.abc import Sequence
from functools import partial

import torch

from opweld.custom_ops.layers.norm import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.custom_ops.runtime.registration import Op


def _sample(draw: Draw, *, layer: bool, add: bool) -> Arguments:
    width = draw.choice(64, 200, 1, 0, 7, 1024, 8200, 16400)
    rows = draw.choice((3,), (2, 5), (), (0,), (2, 3, 7), (70,)) if width <= 1024 else draw.choice((3,), (1, 2))
    normalized = (8, width // 8) if layer and width % 8 == 0 and draw.choice(False, True) else (width,)
    parameter_dtype = draw.choice(draw.dtype, torch.float32)
    arguments: Arguments = {
        "x": draw.floats((*rows, *normalized), scale=draw.choice(1.0, 30.0)),
        "weight": draw.choice(draw.floats(normalized, parameter_dtype), None),
        "eps": draw.choice(1e-6, 1e-2),
        "out_dtype": draw.choice(None, parameter_dtype),
    }
    if add:
        arguments["residual"] = draw.floats((*rows, *normalized), draw.choice(draw.dtype, torch.float32))
    if layer:
        bias = draw.choice(draw.floats(normalized, parameter_dtype), None)
        return arguments | {"normalized_shape": normalized, "bias": bias}
    return arguments | {"weight_offset": draw.choice(0.0, 1.0), "round_before_weight": draw.choice(False, True)}


def _workload(device: torch.device, *, rows: int, width: int, layer: bool, add: bool) -> Arguments:
    arguments: Arguments = {"x": normal(device, rows, width), "weight": normal(device, width), "eps": 1e-6}
    if add:
        arguments["residual"] = normal(device, rows, width)
    if layer:
        arguments |= {"normalized_shape": (width,), "bias": normal(device, width)}
    return arguments


def _case(op: Op, *, layer: bool, add: bool, more_shapes: Sequence[tuple[int, int]] = ()) -> OpCase:
    workload = partial(_workload, layer=layer, add=add)
    return OpCase.of(
        op,
        partial(_sample, layer=layer, add=add),
        {f"{rows}x{width}": partial(workload, rows=rows, width=width) for rows, width in ((32768, 4096), *more_shapes)},
        differentiable=("x", "weight", *["residual"] * add, *["bias"] * layer),
    )


def _sample_gated(draw: Draw) -> Arguments:
    shape = draw.choice((2, 3, 4, 128), (37, 128), (200,), (2, 5, 7), (3, 1), (0, 8), (2, 2, 0), (2, 16400))
    # Heads that lie apart, as when the gate is a part of a wider projection.
    spaced = len(shape) > 2 and draw.choice(True, False)
    gate = draw.floats((*shape[:-2], shape[-2] + 1, shape[-1]))[..., 1:, :] if spaced else draw.floats(shape, scale=4.0)
    weight = draw.choice(draw.floats(shape[-1:], draw.choice(draw.dtype, torch.float32)), None)
    return {
        "x": draw.floats(shape, scale=draw.choice(1.0, 30.0)),
        "gate": gate,
        "weight": weight if shape[-1] <= 1024 else None,  # The interpreter takes seconds over a wide one's gradient.
        "eps": draw.choice(1e-6, 1e-2),
        "activation": draw.choice("silu", "sigmoid"),
        "round_before_weight": draw.choice(False, True),
    }


def _gated_workload(device: torch.device, *, rows: int) -> Arguments:
    """Heads of Qwen3.5-9B, which has 32 for each token."""
    return _workload(device, rows=rows, width=128, layer=False, add=False) | {"gate": normal(device, rows, 128)}


def _sample_modulated(draw: Draw, *, add: bool) -> Arguments:
    *rows, width = shape = draw.choice(
        (2, 5, 64), (3, 37, 200), (2, 3, 4, 48), (3, 7), (1536,), (2, 3, 1), (2, 0, 8), (2, 2, 0), (2, 1, 16400)
    )
    dtype = draw.choice(draw.dtype, torch.float32)

    def chunk() -> torch.Tensor:
        """Of a wider projection, for each sample, for each token, for each position or for all."""
        leading = draw.choice(rows[:1] + [1] * len(rows[1:]), rows, rows[1:], [], [min(size, 1) for size in rows])
        return draw.floats((*leading, 2 * width), dtype)[..., width:]

    arguments: Arguments = {
        "x": draw.floats(shape, scale=draw.choice(1.0, 30.0)),
        "scale": chunk(),
        "shift": draw.choice(chunk(), chunk(), None),
        "eps": draw.choice(1e-6, 1e-2),
        "center": draw.choice(True, False),
        "scale_offset": draw.choice(1.0, 0.0),
        "weight": draw.choice(None, draw.floats((width,), dtype)),
        "bias": draw.choice(None, draw.floats((width,), dtype)),
        "out_dtype": draw.choice(None, dtype),
    }
    if add:
        residual = draw.floats(shape, draw.choice(draw.dtype, torch.float32))
        arguments |= {"residual": residual, "gate": draw.choice(chunk(), None)}
    return arguments


def _modulated_workload(device: torch.device, *, tokens: int, width: int, dtype: torch.dtype, add: bool) -> Arguments:
    shift, scale, gate = normal(device, 1, 1, 3 * width).to(dtype).chunk(3, -1)
    arguments: Arguments = {"x": normal(device, 1, tokens, width), "scale": scale, "shift": shift, "eps": 1e-6}
    return arguments | {"residual": normal(device, 1, tokens, width), "gate": gate} if add else arguments


def _modulated_case(op: Op, *, add: bool) -> OpCase:
    workloads = {
        "flux": partial(_modulated_workload, tokens=4608, width=3072, dtype=torch.bfloat16, add=add),
        "wan": partial(_modulated_workload, tokens=32760, width=1536, dtype=torch.float32, add=add),
    }
    return OpCase.of(op, partial(_sample_modulated, add=add), workloads)


def sample_input_norm(draw: Draw, width: int) -> Arguments:
    """The arguments of an op that may normalise its input."""
    gain = {"norm_weight": draw.floats((width,), draw.choice(draw.dtype, torch.float32)), "eps": 1e-5}
    return draw.choice(gain, {}, {"eps": 0.1}, gain | {"weight_offset": 1.0})


CASES = (
    _case(ops.rms_norm, layer=False, add=False),
    _case(ops.add_rms_norm, layer=False, add=True),
    _case(ops.layer_norm, layer=True, add=False),
    _case(ops.add_layer_norm, layer=True, add=True, more_shapes=((8, 262144), (2048, 262144))),
    OpCase.of(
        ops.gated_rms_norm,
        _sample_gated,
        {f"{rows}x128": partial(_gated_workload, rows=rows) for rows in (131072, 32)},
        differentiable=("x", "gate", "weight"),
    ),
    _modulated_case(ops.modulated_norm, add=False),
    _modulated_case(ops.add_modulated_norm, add=True),
)
