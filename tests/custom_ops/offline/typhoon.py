from functools import partial

import torch


def typhoon(batch, heads):
    blank = partial(torch.empty, dtype=torch.bfloat16)
    return {
        "q": blank(batch, heads, 192),
        "naive_k_cache": blank(1024, heads, 192),
        "naive_v_cache": blank(1024, heads, 128),
        "absorb_kv_cache": blank(batch, 16, 1, 16),
        "absorb_pe_cache": blank(batch, 16, 1, 64),
        "wkv_b1": blank(heads, 128, 16),
        "wkv_b2": blank(heads, 128, 16),
        "kv_seqlens": blank(batch + 1, dtype=torch.int32),
        "softmax_scale": 0.1,
    }


CALLS = {
    "typhoon": ("typhoon_mla", partial(typhoon, 256, 128), False),
    "typhoon-split": ("typhoon_mla", partial(typhoon, 48, 16), False),
}
