from functools import partial

import torch

from tests.custom_ops.offline import blank


def pack(tokens, groups=8, capacity=None):
    routing = {"topk_weights": blank(tokens, 8, dtype=torch.float32), "topk_ids": blank(tokens, 8, dtype=torch.int32)}
    settings = {"num_experts": 256, "groups": groups, "capacity": capacity, "zero_padding": False}
    return {"x": blank(tokens, 7168), **routing, **settings}


def reduce():
    return {"rows": blank(64, 7168), "slots": blank(8, 8, dtype=torch.int32), "weights": blank(8, 8)}


CALLS = {
    "pack": ("moe_pack", partial(pack, 256), True),
    "pack-tiles": ("moe_pack", partial(pack, 16, 256, 16), False),
    "reduce": ("moe_reduce", reduce, True),
}
