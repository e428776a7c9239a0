from functools import partial

import torch

FP8 = torch.float8_e4m3fn
indices = partial(torch.empty, dtype=torch.int32)


def indexer(dtype, q_len, page=64, **more):
    query, key = torch.empty(2, q_len, 64, 128, dtype=dtype), torch.empty(64, page, 1, 128, dtype=dtype)
    arguments = {"query": query, "key": key, "weights": torch.empty(2, q_len, 64), "sparse_count": 512}
    if dtype.itemsize == 1:
        arguments |= {"query_dequant_scale": torch.empty(2, q_len, 64), "key_dequant_scale": torch.empty(64, page, 1)}
    return arguments | {"block_table": indices(2, 2048 // page), "actual_seq_lengths_key": indices(2), **more}


def topk(heads, size):
    query, key = (torch.empty(2, 256, *shape, dtype=torch.bfloat16) for shape in ((heads, size), (size,)))
    limits = {"starts": indices(2, 256), "ends": indices(2, 256), "mask": torch.empty(2, 1, 256, dtype=torch.bool)}
    return {"query": query, "key": key, "weights": torch.empty(2, 256, heads), "k": 128, **limits}


CALLS = {
    "indexer-fp8": ("quant_lightning_indexer", partial(indexer, FP8, 256), False),
    "indexer-int8-t1": ("quant_lightning_indexer", partial(indexer, torch.int8, 1, 16, metadata=indices(1024)), False),
    "indexer-bfloat16": ("lightning_indexer", partial(indexer, torch.bfloat16, 256), False),
    "indexer-topk-32x128": ("indexer_topk", partial(topk, 32, 128), False),
    "indexer-topk-16x256": ("indexer_topk", partial(topk, 16, 256), False),
    "indexer-quantize": (
        "indexer_quantize",
        lambda: {"x": torch.empty(64, 128), "dtype": FP8, "hadamard": True},
        False,
    ),
}
