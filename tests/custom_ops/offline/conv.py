from functools import partial

import torch

from tests.custom_ops.offline import blank


def conv(batch, length, **more):
    return {"x": blank(batch, length, 8192).mT, "weight": blank(8192, 4), **more}


def update(batch, columns, **more):
    return conv(batch, 1, history=blank(batch, 8192, columns), **more)


def gating(tokens, heads, dtype=torch.bfloat16):
    weights = {name: blank(heads, 4096, dtype=dtype) for name in ("a_weight", "b_weight")}
    decay = {"A_log": blank(heads), "dt_bias": blank(heads)}
    return {"x": blank(tokens, 4096, dtype=dtype), **weights, **decay, "norm_weight": blank(4096), "eps": 1e-6}


CALLS = {
    "conv": ("causal_conv1d", partial(conv, 1, 4096), True),
    "conv-packed": ("causal_conv1d", partial(conv, 1, 4, cu_seqlens=blank(3, dtype=torch.int32)), False),
    "conv-update": ("causal_conv1d_update", partial(update, 1, 4), False),
    "conv-update-pool": ("causal_conv1d_update", partial(update, 64, 3, steps=blank(64, dtype=torch.int32),
                                                         state_indices=blank(64, dtype=torch.int64)), False),
    **{f"gating-{tokens}x{heads}": ("gdn_norm_gating_proj", partial(gating, tokens, heads), False)
       for tokens, heads in ((1, 32), (4096, 32), (16384, 64))},
    "gating-float32": ("gdn_norm_gating_proj", partial(gating, 4096, 32, torch.float32), False),
}  # fmt: skip
