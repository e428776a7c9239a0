from functools import partial

import torch

from tests.custom_ops.offline import blank


def gate_up(rows, outputs, dtype=torch.bfloat16, inputs=2048):
    weights = {name: blank(outputs, inputs, dtype=dtype) for name in ("gate_weight", "up_weight")}
    return {"x": blank(rows, inputs, dtype=dtype), **weights, "norm_weight": blank(inputs), "eps": 1e-6}


def qkv(rows):
    weights = {f"{name}_weight": blank(outputs, 2048) for name, outputs in zip("qkv", (2048, 512, 512), strict=True)}
    return {"x": blank(rows, 2048), **weights, "k_bias": blank(512), "eps": 1e-6}


CALLS = {
    **{f"linear-{rows}x{outputs}": ("fused_gate_up", partial(gate_up, rows, outputs), False)
       for rows, outputs in ((1, 2048), (8, 8192), (32, 2048), (32, 8192))},
    **{f"qkv-{rows}": ("fused_qkv", partial(qkv, rows), False) for rows in (1, 8)},
    "linear-1-deep": ("fused_gate_up", partial(gate_up, 1, 2048, inputs=4096), False),
    "linear-float32": ("fused_gate_up", partial(gate_up, 32, 2048, torch.float32), False),
}  # fmt: skip
