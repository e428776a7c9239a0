from functools import partial

import torch


def blitz(size, masked=False):
    query, key, value = (torch.empty(2, heads, 1024, size, dtype=torch.bfloat16) for heads in (4, 2, 2))
    arguments = {"query": query, "key": key, "value": value, "sabi": torch.empty(2, 4, 8, 8, dtype=torch.uint16)}
    if masked:
        lengths = dict.fromkeys(("actual_seq_lengths", "actual_seq_lengths_kv"), torch.empty(2, dtype=torch.int32))
        arguments |= lengths | {"atten_mask": torch.empty(1024, 1024, dtype=torch.bool), "softmax_lse_flag": True}
    return arguments


CALLS = {
    "blitz-d128": ("blitz_sparse_attention", partial(blitz, 128), False),
    "blitz-d128-mask": ("blitz_sparse_attention", partial(blitz, 128, masked=True), False),
    "blitz-d256-mask": ("blitz_sparse_attention", partial(blitz, 256, masked=True), False),
}
