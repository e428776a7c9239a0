import torch

from tests.custom_ops.offline import blank


def loss():
    layer = {"x": blank(2, 8), "weight": blank(2048, 8), "target": blank(2, dtype=torch.int64)}
    return layer | {"label_smoothing": 0.1, "softcap": 30.0}


CALLS = {"cross-entropy": ("linear_cross_entropy_forward", loss, True)}
