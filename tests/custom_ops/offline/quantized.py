from functools import partial

import torch

from opweld.fake_impls.weight_layout import parse_layout
from tests.custom_ops.offline import blank
from tests.custom_ops.offline.experts import experts

INT4, NVFP4, FP8 = "v1:int4:group128:bfloat16:zeros", "v1:fp4:group16:e5m3", "v1:fp8:group128:float32"


def packed_weight(layout, outputs, inputs, *experts):
    return blank(*experts, *parse_layout(layout).shape(outputs, inputs), dtype=torch.uint8)


def quantized(layout, rows, outputs=14336, inputs=4096, dtype=torch.bfloat16):
    weight = packed_weight(layout, outputs, inputs)
    return {"x": blank(rows, inputs, dtype=dtype), "weight": weight, "layout": layout, "outputs": outputs}


def clamped_gate_up(rows):
    weights = {name: packed_weight(INT4, 2048, 4096) for name in ("gate_weight", "up_weight")}
    return {"x": blank(rows, 4096), **weights, "layout": INT4, "outputs": 2048, "limit": 10.0}


def quantized_experts(tokens, layout):
    routing = {name: value for name, value in experts(tokens).items() if name not in ("w13", "w2")}
    weights = {"w13": packed_weight(layout, 768, 512, 32), "w2": packed_weight(layout, 512, 384, 32)}
    return routing | weights | {"w13_layout": layout, "w2_layout": layout, "width": 384}


def marlin_across(rows):
    words = partial(blank, dtype=torch.int32)
    weight = {"weights": words(8, 32, 4, 64), "scales": blank(8, 1, 512), "zeros": words(8, 1, 64)}
    return {"inputs": blank(8, rows, 512), **weight, "group_size": 128, "format": "k16n32_grouped_n"}


QUANTIZED = {
    "int4-m1": partial(quantized, INT4, 1),
    "int4-m16": partial(quantized, INT4, 16),
    "int4-m16-split": partial(quantized, INT4, 16, 4096, 14336, torch.float16),
    "fp8-m16-narrow": partial(quantized, FP8, 16, 1024),
    "fp8-by-rows-m1": partial(quantized, "v2:fp8", 1),
    "int8-by-rows-m32": partial(quantized, "v2:int8", 32),
    "fp8-m64": partial(quantized, FP8, 64),
    "nvfp4-m2048": partial(quantized, NVFP4, 2048),
}


CALLS = {
    **{call: ("quantized_linear", make, call == "int4-m1") for call, make in QUANTIZED.items()},
    "int4-clamped": ("quantized_gate_up", partial(clamped_gate_up, 16), False),
    "int4-gated-m128": ("quantized_gate_up", partial(clamped_gate_up, 128), False),
    "int4-symmetric-m128": ("quantized_linear", partial(quantized, "v1:int4:group32:float16", 128), False),
    "int4-float32": ("quantized_linear", partial(quantized, INT4, 16, dtype=torch.float32), False),
    "mxfp4-experts-t1": ("quantized_moe", partial(quantized_experts, 1, "v1:fp4:group32:e8m0"), False),
    "marlin-across": ("marlin_w4a16", partial(marlin_across, 16), False),
}  # fmt: skip
