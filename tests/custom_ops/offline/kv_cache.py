from functools import partial

import torch

from opweld import KVCache
from opweld.custom_ops.cases import CASES
from opweld.testing.drawing import SeededDraw
from tests.custom_ops.offline import blank


def cache(size, format="16-bit", dtype=torch.bfloat16, page_size=64):
    table = blank(1, 4096 // page_size, dtype=torch.int32)
    made = KVCache.allocate(4, 2, page_size, size, format, dtype=dtype)
    return {"k_cache": made.k, "v_cache": made.v, "k_scales": made.k_scales, "v_scales": made.v_scales} | {
        "block_table": table,
        "format": format,
    }


def cached_attention(size, q_len, format="16-bit", dtype=torch.bfloat16, page_size=64, rope=0):
    q, mask = blank(1, 8, q_len, size, dtype=dtype), blank(1, 1, q_len, 4096, dtype=torch.float32)
    ropes = {"q_rope": blank(1, 8, q_len, rope), "k_rope_cache": blank(4, 2, page_size, rope)} if rope else {}
    return {"q": q, "mask": mask, **ropes, **cache(size, format, dtype, page_size)}


def append(tokens, format):
    heads = {"q": blank(1, 8, tokens, 256), "k": blank(1, 2, tokens, 256), "v": blank(1, 2, tokens, 256)}
    rotation = {"cos": blank(tokens, 128), "sin": blank(tokens, 128), "k_norm_weight": blank(256)}
    return heads | rotation | cache(256, format) | {"positions": blank(1, dtype=torch.int64)}


def new_token(size, dtype=torch.bfloat16):
    shapes = {"q": (1, 8, 1, size), "k": (1, 2, 1, size), "v": (1, 2, 1, size), "cos": (1, size), "sin": (1, size)}
    shapes |= {"k_cache": (1, 2, 4096, size), "v_cache": (1, 2, 4096, size), "q_norm_weight": (size,)}
    return {name: blank(*shape, dtype=dtype) for name, shape in shapes.items()} | {
        "positions": blank(dtype=torch.int64)
    }


def append_with_gaps():
    """Bytes that cannot be stored in vectors change threads one by one, through shared memory."""
    rows = {name: blank(4, 2, 64, size + 1, dtype=torch.int8)[..., 1:] for name, size in (("k", 256), ("v", 64))}
    scales = {name: blank(4, 2, 64, groups, dtype=torch.float16) for name, groups in (("k", 4), ("v", 1))}
    stored = {"k_cache": rows["k"], "v_cache": rows["v"], "k_scales": scales["k"], "v_scales": scales["v"]}
    new = {"k": blank(4, 2, 37, 256), "v": blank(4, 2, 37, 64), "positions": blank(4, dtype=torch.int64)}
    return new | stored | {"block_table": None, "format": "int8-group64"}


def append_with_scattered_scales():
    """The keys' and the values' stores want the same places in different layouts."""
    return CASES["kv_cache_append"].sample(SeededDraw("kv_cache_append 46", torch.bfloat16, "cpu"))


CALLS = {
    "cache-d128": ("cache_attention", partial(cached_attention, 128, 16, page_size=16), False),
    "cache-d128-rk8v4": ("cache_attention", partial(cached_attention, 128, 1, "rk8v4"), False),
    "cache-d128-decode": ("cache_attention", partial(cached_attention, 128, 1, rope=128), False),
    "cache-d128-int8": ("cache_attention", partial(cached_attention, 128, 4, "int8-group64"), False),
    "cache-d256-int8": ("cache_attention", partial(cached_attention, 256, 1, "int8-group64"), False),
    "cache-d256": ("cache_attention", partial(cached_attention, 256, 16, rope=128), False),
    "cache-d256-fp8": ("cache_attention", partial(cached_attention, 256, 16, "fp8"), False),
    "cache-d512": ("cache_attention", partial(cached_attention, 512, 16, rope=128), False),
    "cache-float32": ("cache_attention", partial(cached_attention, 512, 1, dtype=torch.float32), False),
    "token-d128": ("rope_cache_attention", partial(new_token, 128), False),
    "token-d512-float32": ("rope_cache_attention", partial(new_token, 512, torch.float32), False),
    "append-fp8": ("rope_cache_append", partial(append, 1, "fp8"), False),
    "append-rk8v4": ("rope_cache_append", partial(append, 64, "rk8v4"), False),
    "merge": ("merge_attention_states", lambda: {"out_a": blank(1, 2, 64, 128), "lse_a": blank(1, 2, 64),
                                                 "out_b": blank(1, 2, 64, 128), "lse_b": blank(1, 2, 64)}, False),
    "append-with-gaps": ("kv_cache_append", append_with_gaps, False),
    "append-scattered-scales": ("kv_cache_append", append_with_scattered_scales, False),
}  # fmt: skip
