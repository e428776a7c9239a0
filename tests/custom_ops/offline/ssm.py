from functools import partial

import torch

from tests.custom_ops.offline import blank
from tests.custom_ops.offline.delta import step


def tokens(length, state_size=128, dtype=torch.bfloat16, heads=4):
    floats = partial(blank, dtype=dtype)
    return {
        "x": floats(1, length, heads, 64),
        "dt": floats(1, length, heads),
        "A": blank(heads, dtype=torch.float32),
        **{name: floats(1, length, 1, state_size) for name in "BC"},
        **{name: floats(heads) for name in ("D", "dt_bias")},
        "dt_softplus": True,
    }


def varlen_step():
    return tokens(1024) | step(64) | {"states": blank(8, 4, 64, 128, dtype=torch.float32)}


def decode_step():
    operands = {"x": blank(1, 4, 64), "dt": blank(1, 4, 1), "A": blank(4, 1, 1), "dt_softplus": True}
    return operands | {name: blank(1, 1, 128) for name in "BC"} | {"state": blank(1, 4, 64, 128, dtype=torch.float32)}


CALLS = {
    "ssm": ("ssm_chunk_scan", partial(tokens, 1024), True),
    "ssm-wide": ("ssm_chunk_scan", partial(tokens, 64, 256), True),
    "ssm-float32-wide": ("ssm_chunk_scan", partial(tokens, 64, 256, torch.float32), False),
    "ssm-varlen-step": ("ssm_varlen_update", varlen_step, False),
    "ssm-step": ("selective_state_update", decode_step, False),
}
