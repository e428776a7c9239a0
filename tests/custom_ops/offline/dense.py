from functools import partial

import torch

from tests.custom_ops.offline import blank


def product(rows, columns, depth, dtype=torch.bfloat16):
    floats = partial(blank, dtype=dtype)
    return {"input": floats(rows, depth), "other": floats(depth, columns), "bias": floats(columns)}


def layer(rows, outputs, inputs, **more):
    return {"x": blank(2, rows // 2, inputs), "weight": blank(outputs, inputs), "bias": blank(outputs), **more}


def gated_residual(rows, outputs, inputs):
    gate = blank(2, 1, outputs, dtype=torch.float32)
    return layer(rows, outputs, inputs, residual=blank(2, rows // 2, outputs), gate=gate)


def several(rows, **outputs):
    weights = {f"{name}_weight": blank(count, 2048) for name, count in outputs.items()}
    return {"x": blank(rows, 2048), **weights, f"{next(iter(outputs))}_bias": blank(next(iter(outputs.values())))}


CALLS = {
    "layer-gelu": ("fused_linear", partial(layer, 4096, 4096, 1024, activation="gelu"), False),
    "layer-gated-residual": ("fused_linear", partial(gated_residual, 4608, 3072, 3072), False),
    "layer-narrow": ("fused_linear", partial(gated_residual, 256, 2048, 8192), False),
    "down-96-rows": ("fused_linear", partial(layer, 96, 2048, 8192), False),
    "down-narrow": ("fused_linear", partial(layer, 32, 2048, 8192), False),
    "down-32-rows": ("fused_linear", partial(layer, 32, 4096, 14336), False),
    "layer-qkv": ("fused_qkv", partial(several, 256, q=2048, k=512, v=512), False),
    "layer-gate-up": ("fused_gate_up", partial(several, 4096, gate=8192, up=8192), False),
    "matmul-split": ("matmul", partial(product, 512, 512, 16384), False),
    "matmul-128-rows": ("matmul", partial(product, 128, 14336, 4096), False),
    "matmul-staged": ("matmul", partial(product, 256, 256, 257), False),
    "matmul-float32": ("matmul", partial(product, 16, 4096, 256, torch.float32), False),
    "matmul-32-rows": ("matmul", partial(product, 32, 4096, 4096), False),
}
