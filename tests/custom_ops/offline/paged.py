from functools import partial

import torch

from opweld import KVCache
from tests.custom_ops.offline import blank


def step(size, format="16-bit", heads=32, tokens=512, sequences=64, page_size=64, dtype=torch.bfloat16, **options):
    cache, integers = KVCache.allocate(2, 8, page_size, size, format, dtype=dtype), partial(blank, dtype=torch.int32)
    return {
        "q": blank(tokens, heads, size, dtype=dtype),
        "k_cache": cache.k,
        "v_cache": cache.v,
        "cu_seqlens_q": integers(sequences + 1),
        "lengths": integers(sequences),
        "pages": integers(4096),
        "page_offsets": integers(sequences),
        "k_scales": cache.k_scales,
        "v_scales": cache.v_scales,
        "format": format,
        **options,
    }


STEPS = {
    "d64": partial(step, 64, heads=64, sinks=blank(64)),
    "d128": partial(step, 128),
    "d128-rk8v4": partial(step, 128, "rk8v4"),
    "d256": partial(step, 256, softcap=30.0, sequences=2),
    "d256-fp8": partial(step, 256, "fp8", heads=128),
    "d512": partial(step, 512, page_size=16),
    "d64-float32": partial(step, 64, dtype=torch.float32),
    "d512-float32": partial(step, 512, dtype=torch.float32),
}
CALLS = {f"paged-{name}": ("paged_attention", make, False) for name, make in STEPS.items()}
