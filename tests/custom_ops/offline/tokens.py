from functools import partial

import torch

from tests.custom_ops.offline import blank


def sampling(vocabulary, filters):
    floats, integers = (blank(2, dtype=dtype) for dtype in (torch.float32, torch.int64))
    arguments = {"logits": blank(2, vocabulary), "temperature": floats, "seeds": integers, "offsets": integers}
    if not filters:
        return arguments | dict.fromkeys(("top_k", "top_p", "min_p", "counts", "slots", "penalties"))
    penalty = {"counts": blank(4, vocabulary, dtype=torch.int32), "penalties": blank(2, 3, dtype=torch.float32)}
    return arguments | penalty | {"slots": integers, "top_k": integers, "top_p": floats, "min_p": floats}


def warping():
    logits, times = blank(2, 2, 151_936, dtype=torch.float32)
    seen = {"seen": blank(2, 1024, dtype=torch.int64), "first_seen": blank(2, dtype=torch.int64)}
    return {"logits": logits, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "times": times, **seen}


CALLS = {
    "tokens-filtered": ("sample_tokens", partial(sampling, 151_936, True), False),
    "tokens-unaligned": ("sample_tokens", partial(sampling, 50_257, False), False),
    "tokens-warped": ("warp_logits", warping, False),
}
