from functools import partial

import torch

from tests.custom_ops.offline import blank

INDICES = partial(blank, dtype=torch.int32)


def attention(tokens, dtype=torch.bfloat16, quantized=False):
    cache = blank(32, 64, 1, 640, dtype=torch.uint8) if quantized else blank(32, 64, 1, 512, dtype=dtype)
    return {
        "q": blank(1, tokens, 64, 512, dtype=dtype),
        "ori_kv": cache,
        "cmp_kv": cache,
        "cmp_sparse_indices": INDICES(1, tokens, 1, 512),
        "ori_block_table": INDICES(1, 32),
        "cmp_block_table": INDICES(1, 32),
        "seqused_kv": INDICES(1),
        "sinks": blank(64),
        "metadata": INDICES(1024),
    }


def mla():
    queries = {"q_nope": blank(200, 128, 512), "q_rope": blank(200, 128, 64), "softmax_scale": 0.1}
    return queries | {"kv_cache": blank(200, 64, 1, 512), "pe_cache": blank(200, 64, 1, 64)}


def padded_mla():
    bounds = {name: INDICES(200) for name in ("kv_starts", "kv_seqlens", "cache_batch_idx")}
    return mla() | bounds | {"mask": blank(200, 64, dtype=torch.bool)}


def sparse_mla(heads, size, rotary):
    queries = {"q_nope": blank(1, 80, heads, size), "q_rope": blank(1, 80, heads, rotary), "softmax_scale": 0.1}
    caches = {"kv_cache": blank(1, 4096, 1, size), "pe_cache": blank(1, 4096, 1, rotary)}
    return queries | caches | {"indices": INDICES(1, 80, 1, 256)}


def write():
    return {"x": blank(8, 512), "kv_cache": blank(2, 16, 1, 640, dtype=torch.uint8), "slot_mapping": INDICES(8)}


CALLS = {
    "sparse": ("sparse_attn_sharedkv", partial(attention, 400), True),
    "sparse-float32": ("sparse_attn_sharedkv", partial(attention, 400, torch.float32), True),
    "sparse-fp8": ("kv_quant_sparse_attn_sharedkv", partial(attention, 4, quantized=True), False),
    "sparse-plan": (
        "sparse_attn_sharedkv_metadata",
        lambda: {"seqused_kv": INDICES(4), "num_tokens": 4, "num_heads": 64},
        False,
    ),
    "sparse-mla": ("sparse_mla", partial(sparse_mla, 128, 512, 64), True),
    "sparse-mla-groups": ("sparse_mla", partial(sparse_mla, 8, 256, 256), False),
    "sparse-write": ("kv_compress_epilog", write, False),
    "mla": ("mla_decode", mla, False),
    "mla-padded": ("mla_decode", padded_mla, False),
}
