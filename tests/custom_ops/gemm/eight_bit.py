"""Weights whose layers round their activations too."""

import torch

from opweld import QuantizedWeight
from opweld.custom_ops.gemm.quantized.rounding import round_matrix

FORMATS = ("fp8", "fp8-block128", "int8")


def weight_of(randn, format, static, *shape):
    matrices = (randn(*shape, grad=False) * shape[-1] ** -0.5).reshape(-1, *shape[-2:])
    unit = 4 / (127 if format == "int8" else 448)
    weights = [
        QuantizedWeight.from_codes(*round_matrix(matrix, format), True, unit * (1 + index) if static else None)
        for index, matrix in enumerate(matrices)
    ]
    return QuantizedWeight.stack(weights) if len(shape) == 3 else weights[0]


def experts_call(randn, format, static, tokens, hidden, width):
    w13, w2 = weight_of(randn, format, static, 3, 2 * width, hidden), weight_of(randn, format, static, 3, hidden, width)
    shapes = {"x": (tokens, hidden), "topk_weights": (tokens, 2), "b13": (3, 2 * width), "residual": (tokens, hidden)}
    call = {name: randn(*shape, dtype=torch.bfloat16, grad=False) for name, shape in shapes.items()}
    layouts = {"w13_layout": w13.layout, "w2_layout": w2.layout, "width": width}
    return (
        call | layouts | {"w13": w13.data, "w2": w2.data, "topk_ids": torch.randint(4, (tokens, 2)).to(w2.data.device)}
    )
