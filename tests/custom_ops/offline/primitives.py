from functools import partial

import torch

from tests.custom_ops.offline import blank


def softmax(*shape, dim=-1, dtype=torch.bfloat16):
    return {"input": blank(*shape, dtype=dtype), "dim": dim}


def dot(dtype):
    return {"input": blank(2**14, dtype=dtype), "tensor": blank(2**14, dtype=dtype)}


def embedding():
    return {"input": torch.zeros(64, dtype=torch.int64), "weight": blank(16, 4096)}


def boxes():
    return {"boxes": blank(100, 4, dtype=torch.float32), "scores": blank(100), "iou_threshold": 0.5}


CALLS = {
    "add": ("add", lambda: {"input": blank(4, 16, 1024), "other": blank(4, 1, 1024)}, False),
    "gelu": ("activation", lambda: {"input": blank(4096), "function": "gelu"}, False),
    "transpose": ("transpose", lambda: {"input": blank(256, 256)}, False),
    "sum-columns": ("sum", lambda: {"input": blank(128, 256), "dim": [0]}, False),
    "dot-e4m3": ("dot", partial(dot, torch.float8_e4m3fn), False),
    "softmax": ("softmax", partial(softmax, 8, 4096), False),
    "softmax-wide": ("softmax", partial(softmax, 132, 32768), True),
    "softmax-across": ("softmax", partial(softmax, 132, 2048, 32, dim=1), True),
    "softmax-split": ("softmax", partial(softmax, 2, 1 << 20), False),
    "embedding": ("embedding", embedding, True),
    "nms": ("nms_padded", boxes, False),
}
