from functools import partial

import torch

from tests.custom_ops.offline import blank


def tokens(length, key_size=128, dtype=torch.bfloat16):
    keys = {name: blank(1, length, 2, key_size, dtype=dtype) for name in "qk"}
    gates = {name: blank(1, length, 4, dtype=torch.float32) for name in ("g", "beta")}
    return keys | gates | {"v": blank(1, length, 4, 128, dtype=dtype), "use_qk_l2norm_in_kernel": True}


CALLS = {
    "delta": ("chunk_gated_delta_rule", partial(tokens, 256), True),
    "delta-float32-wide": ("chunk_gated_delta_rule", partial(tokens, 256, 256, torch.float32), False),
    "delta-step": (
        "gated_delta_update",
        lambda: tokens(1) | {"states": blank(1, 4, 128, 128, dtype=torch.float32)},
        False,
    ),
}
