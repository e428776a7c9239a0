from functools import partial

import torch

from tests.custom_ops.offline import blank


def product(rows, columns, depth, dtype=torch.bfloat16):
    floats = partial(blank, dtype=dtype)
    return {"input": floats(rows, depth), "other": floats(depth, columns), "bias": floats(columns)}


CALLS = {
    "matmul-split": ("matmul", partial(product, 512, 512, 16384), False),
    "matmul-128-rows": ("matmul", partial(product, 128, 14336, 4096), False),
    "matmul-staged": ("matmul", partial(product, 256, 256, 257), False),
    "matmul-float32": ("matmul", partial(product, 16, 4096, 256, torch.float32), False),
    "matmul-32-rows": ("matmul", partial(product, 32, 4096, 4096), False),
}
