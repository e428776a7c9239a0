"""Greedy suppression in plain torch, one box at a time."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def nms_padded(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None
) -> tuple[Tensor, Tensor]:
    order = ranking(scores)
    ranked = boxes[order].to(accumulator_dtype(boxes))
    threshold = iou_threshold if ranked.dtype == torch.float64 else float32_threshold(iou_threshold, boxes.device)
    lows, highs = ranked[:, :2], ranked[:, 2:]
    areas = (highs - lows).prod(1)
    kept = torch.ones_like(order, dtype=torch.bool)
    for rank in range(len(order) - 1):
        if boxes.is_cpu and not kept[rank]:  # On a GPU, asking would wait for it.
            continue
        worse = slice(rank + 1, None)
        shared = (highs[worse].minimum(highs[rank]) - lows[worse].maximum(lows[rank])).clamp(min=0).prod(1)
        kept[worse] &= ~(kept[rank] & (shared / (areas[rank] + areas[worse] - shared) > threshold))

    capacity = len(order) if max_output is None else max_output
    kept_first = order.where(kept, -1)[kept.argsort(descending=True, stable=True)]
    return torch.cat((kept_first, order.new_full((capacity,), -1)))[:capacity], kept.sum().clamp(max=capacity)


def ranking(scores: Tensor) -> Tensor:
    """Best first. Equal scores keep their order, and NaN is best."""
    return scores.contiguous().argsort(descending=True, stable=True)


def float32_threshold(threshold: float, device: torch.device) -> float:
    """What torchvision in effect compares a float32 overlap with, which matters when the overlap is, say, just 3/10.

    On CUDA it rounds the threshold to the nearest float32. On a CPU it does not round, which is as if it rounded down.
    """
    nearest = torch.tensor(threshold, dtype=torch.float32, device="cpu")
    if device.type == "cpu" and nearest.item() > threshold:
        return nearest.nextafter(nearest - torch.inf).item()
    return nearest.item()
