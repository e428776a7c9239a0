from functools import partial

import torch

from tests.custom_ops.offline import blank


def tokens(length, key_size=128, dtype=torch.bfloat16, heads=4):
    keys = {name: blank(1, length, heads // 2, key_size, dtype=dtype) for name in "qk"}
    gates = {name: blank(1, length, heads, dtype=torch.float32) for name in ("g", "beta")}
    return keys | gates | {"v": blank(1, length, heads, 128, dtype=dtype), "use_qk_l2norm_in_kernel": True}


def step(num_seqs):
    return {"cu_seqlens": blank(num_seqs + 1, dtype=torch.int32), "state_indices": blank(num_seqs, dtype=torch.int32)}


def rule_step(length, num_seqs):
    return tokens(length, heads=32) | step(num_seqs) | {"states": blank(8, 32, 128, 128, dtype=torch.float32)}


def kda(make, *arguments):
    call = make(*arguments)
    return call | {"g": blank(*call["g"].shape, call["k"].shape[3], dtype=torch.float32)}


def conv_step(length, num_seqs):
    return {"x": blank(1, length, 8192).mT, "history": blank(8, 4, 8192).mT, "weight": blank(8192, 4)} | step(num_seqs)


CALLS = {
    "delta": ("chunk_gated_delta_rule", partial(tokens, 256), True),
    "delta-float32-wide": ("chunk_gated_delta_rule", partial(tokens, 256, 256, torch.float32), False),
    "delta-step": (
        "gated_delta_update",
        lambda: tokens(1) | {"states": blank(1, 4, 128, 128, dtype=torch.float32)},
        False,
    ),
    "delta-varlen-step": ("gated_delta_update", partial(rule_step, 1024, 512), False),
    "kda": ("chunk_gated_delta_rule", partial(kda, tokens, 256), True),
    "kda-wide": ("chunk_gated_delta_rule", partial(kda, tokens, 256, 256, torch.float16), True),
    "kda-float32-wide": ("chunk_gated_delta_rule", partial(kda, tokens, 256, 256, torch.float32), False),
    "kda-varlen-step": ("gated_delta_update", partial(kda, rule_step, 1024, 512), False),
    "conv-varlen-step": ("causal_conv1d_update", partial(conv_step, 512, 512), False),
}
