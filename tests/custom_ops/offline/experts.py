from functools import partial

import torch

from tests.custom_ops.offline import blank


def experts(tokens, dtype=torch.bfloat16, gpt_oss=False):
    floats = partial(blank, dtype=dtype)
    arguments = {
        "x": floats(tokens, 512),
        "topk_weights": floats(tokens, 4),
        "topk_ids": blank(tokens, 4, dtype=torch.int32),
    }
    if not gpt_oss:
        return arguments | {"w13": floats(32, 768, 512), "w2": floats(32, 512, 384)}
    weights = {
        "w13": floats(32, 512, 768).mT,
        "w2": floats(32, 384, 512).mT,
        "b13": floats(32, 768),
        "b2": floats(32, 512),
    }
    return arguments | weights | {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0, "interleaved": True}


CALLS = {
    "route": ("moe_route", lambda: {"logits": blank(8, 256), "top_k": 8, "score": "sigmoid", "bias": blank(256),
                                    "groups": 8, "top_groups": 4, "group_score": "top2_sum"}, True),
    "combine": ("moe_combine", lambda: {"rows": blank(32, 2048), "topk_weights": blank(4, 8)}, True),
    **{f"experts-t{tokens}": ("fused_moe", partial(experts, tokens), False) for tokens in (1, 32, 128, 512)},
    "experts-train": ("fused_moe", partial(experts, 4096), True),
    "moe-float16-train": ("fused_moe", partial(experts, 4096, torch.float16), True),
    "experts-gpt-oss-t1": ("fused_moe", partial(experts, 1, gpt_oss=True), False),
    "experts-gpt-oss-train": ("fused_moe", partial(experts, 4096, gpt_oss=True), True),
    "experts-float32": ("fused_moe", partial(experts, 512, torch.float32), True),
}  # fmt: skip
