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


def step():
    blank, indices = partial(torch.empty, dtype=torch.bfloat16), partial(torch.empty, dtype=torch.int32)
    return {
        "q": blank(64, 32, 192),
        "kv_cache": blank(8, 1, 64, 512),
        "pe_cache": blank(8, 1, 64, 64),
        "wkv_b1": blank(32, 128, 512),
        "wkv_b2": blank(32, 128, 512),
        "cu_seqlens_q": indices(5),
        "lengths": indices(4),
        "pages": indices(64),
        "page_offsets": indices(4),
        "softmax_scale": 0.1,
        "max_expanded": 80,
        "min_expanded_queries": 48,
        "prefix_pages": 2,
    }


CALLS = {
    "typhoon-paged": ("paged_mla", step, False),
    "typhoon": ("typhoon_mla", partial(typhoon, 256, 128), False),
    "typhoon-split": ("typhoon_mla", partial(typhoon, 48, 16), False),
}
