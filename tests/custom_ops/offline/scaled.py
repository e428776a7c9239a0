from functools import partial

import torch

from tests.custom_ops.offline import blank

ROWS, OUTPUTS, INPUTS = 4096, 4096, 1024


def product(scaling, *prefixes, experts=()):
    codes = partial(blank, dtype=torch.int8 if scaling == "int8" else torch.float8_e4m3fn)
    scales, blocks = partial(blank, dtype=torch.float32), INPUTS // 128 if scaling == "block" else 1
    arguments = {"x": codes(ROWS, INPUTS), "x_scales": scales(ROWS, blocks), "out_dtype": torch.bfloat16}
    for prefix in prefixes or [""]:
        arguments[f"{prefix}weight"] = codes(*experts, OUTPUTS, INPUTS)
        arguments[f"{prefix or 'weight_'}scales"] = scales(*experts, OUTPUTS // (128 if blocks > 1 else 1), blocks)
    return arguments | ({"sizes": blank(*experts, dtype=torch.int32)} if experts else {})


def rounded(**settings):
    return {"x": blank(ROWS, OUTPUTS), **settings}


CALLS = {
    "scaled-row": ("scaled_linear", partial(product, "row"), False),
    "scaled-block": ("scaled_linear", partial(product, "block"), False),
    "scaled-int8": ("scaled_linear", partial(product, "int8"), False),
    "scaled-gated": ("scaled_linear_quantize", lambda: product("row", "", "up_") | {"activation": "silu"}, False),
    "scaled-experts": ("scaled_group_gemm", partial(product, "block", experts=(8,)), False),
    "quantize-rows": ("quantize_rows", partial(rounded, format="fp8"), False),
    "quantize-norm": ("norm_quantize", partial(rounded, format="int8", eps=1e-6, center=False), False),
    "quantize-blocks": ("quantize_blocks", partial(rounded, rows=1, transposed_rows=128), False),
}
