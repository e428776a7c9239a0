import torch

from tests.custom_ops.offline import blank


def greedy():
    return {"logits": blank(1, 4, 248_320), "drafts": blank(1, 3, dtype=torch.int64)}


def sampling():
    return greedy() | {"uniforms": blank(1, 4, dtype=torch.float32), "draft_logits": blank(1, 3, 248_320)}


CALLS = {"drafts-greedy": ("accept_drafts", greedy, False), "drafts-sampling": ("accept_drafts", sampling, False)}
