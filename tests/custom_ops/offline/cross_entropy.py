import torch

from tests.custom_ops.offline import blank


def loss():
    layer = {"x": blank(2, 8), "weight": blank(2048, 8), "target": blank(2, dtype=torch.int64)}
    return layer | {"label_smoothing": 0.1, "softcap": 30.0}


def log_probs():
    layer = {"x": blank(512, 512), "weight": blank(32768, 512), "target": blank(512, dtype=torch.int64)}
    return layer | {"count": blank(dtype=torch.int64), "keeps_slopes": True}


def divergence():
    return {"x": blank(2, 8), "weight": blank(2048, 8), "teacher_x": blank(2, 8), "teacher_weight": blank(2048, 8)}


CALLS = {
    "cross-entropy": ("linear_cross_entropy_forward", loss, True),
    "log-probs": ("linear_log_probs_forward", log_probs, True),
    "kl-divergence": ("linear_kl_div_forward", divergence, True),
}
