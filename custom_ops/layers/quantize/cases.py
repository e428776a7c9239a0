"""Test and benchmark cases of the quantisers."""

from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.layers.quantize import ops
from opweld.custom_ops.layers.quantize.reference import dequantized
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.fake_impls.quantize import FORMATS, is_by_blocks


def decoded(codes: Tensor | None, scales: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """In bfloat16, which holds e4m3. Its step allows for the odd value that a rounding tips into the next code."""
    return None if codes is None or scales is None else dequantized(codes, scales, torch.bfloat16), *others


def _both_decoded(*outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    return *decoded(*outputs[:2]), *decoded(*outputs[2:])


def sample_static_scale(draw: Draw) -> Arguments:
    """With the smaller one, some values saturate."""
    return draw.choice({}, {}, {"static_scale": draw.lay_out(torch.tensor([draw.choice(0.03, 0.004)]))})


def _sample_format(draw: Draw) -> Arguments:
    format = draw.choice(*FORMATS)
    return {"format": format} | ({} if is_by_blocks(format) else sample_static_scale(draw))


def _sample_rows(draw: Draw) -> Arguments:
    shape = draw.choice((5, 256), (2, 35, 200), (130,), (70, 3), (3, 2200), (2, 16400), (0, 8))
    return {"x": draw.floats(shape), **_sample_format(draw)}


def _sample_norm(draw: Draw) -> Arguments:
    shape = draw.choice((5, 256), (2, 35, 200), (130,), (2, 3, 1536), (2, 16400), (0, 8))
    vector, per_sample = (
        partial(draw.floats, shape[-1:]),
        partial(draw.floats, (*shape[:-2], *[1] * (len(shape) > 1), shape[-1])),
    )
    form = draw.choice(
        {"center": False, "weight": vector(), "round_before_weight": draw.choice(False, True)},
        {"center": False, "weight": vector(), "weight_offset": 1.0},
        {"center": True, "weight": vector(), "bias": vector()},
        {"center": True, "scale": per_sample(), "shift": per_sample(), "out_dtype": draw.dtype},
    )
    added = draw.choice({}, {"residual": draw.floats(shape), "gate": draw.choice(None, per_sample())})
    return {"x": draw.floats(shape), "eps": 1e-6, **_sample_format(draw), **form, **added}


def _sample_blocks(draw: Draw) -> Arguments:
    rows, transposed_rows = draw.choice((1, 128), (1, 1), (128, 0), (0, 128), (128, 128))
    x = draw.floats(draw.choice((130, 144), (2, 40, 200), (3, 7), (0, 8), (4, 0)))
    return {"x": x, "rows": rows, "transposed_rows": transposed_rows}


def _workload(device: torch.device, width: int, **settings: object) -> Arguments:
    return {"x": normal(device, 16384, width), **settings}


def _norm_workload(device: torch.device) -> Arguments:
    return _workload(device, 4096, format="fp8", eps=1e-6, center=False, weight=normal(device, 4096))


CASES = (
    OpCase.of(
        ops.quantize_rows,
        _sample_rows,
        {
            f"{format}-{width}": partial(_workload, width=width, format=format)
            for format in ("fp8", "fp8-block128", "int8")
            for width in (4096, 14336)
        },
        stored=("static_scale",),
        decode=decoded,
    ),
    OpCase.of(ops.norm_quantize, _sample_norm, {"rms": _norm_workload}, stored=("static_scale",), decode=decoded),
    OpCase.of(
        ops.quantize_blocks,
        _sample_blocks,
        {
            name: partial(_workload, width=4096, rows=rows, transposed_rows=transposed)
            for name, (rows, transposed) in {
                "input": (1, 128),
                "gradient": (1, 1),
                "weight": (128, 0),
                "transposed": (0, 128),
            }.items()
        },
        decode=_both_decoded,
    ),
)
