from functools import partial

import torch

from tests.custom_ops.offline import blank


def gating(tokens, count=4, dtype=torch.bfloat16, weight_dtype=torch.float32, is_head=False):
    logits, parameter = count if is_head else (2 + count) * count, partial(blank, dtype=weight_dtype)
    return {
        "streams": blank(tokens, count, 4096, dtype=dtype),
        "weight": parameter(logits, count * 4096),
        "base": parameter(logits),
        "scale": parameter(1 if is_head else 3),
    }


def mix():
    return {"streams": blank(64, 4, 4096), "update": blank(64, 4096), "post": blank(64, 4), "comb": blank(64, 4, 4)}


CALLS = {
    "hyper": ("hyper_connection", partial(gating, 4096), False),
    "hyper-narrow-weight": ("hyper_connection", partial(gating, 4096, weight_dtype=torch.bfloat16), False),
    "hyper-8-streams": ("hyper_connection", partial(gating, 4096, 8, torch.float16), False),
    "hyper-head": ("hyper_head", partial(gating, 1, weight_dtype=torch.bfloat16, is_head=True), False),
    "hyper-mix": ("hyper_mix", mix, False),
}
