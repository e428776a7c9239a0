"""Test and benchmark cases of non-maximum suppression."""

from functools import partial

import torch

from opweld.custom_ops.primitives.nms import ops
from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase


def _sample(draw: Draw) -> Arguments:
    """Whole coordinates and these thresholds give the same verdicts in every dtype, exact ties included."""
    count = draw.choice(20, 150, 64, 1, 0)
    corners, extents = draw.integers((count, 2), 0, draw.choice(8, 40)), draw.integers((count, 2), 0, 12)
    return {
        "boxes": draw.lay_out(torch.cat((corners, corners + extents), 1).to(draw.dtype)),
        "scores": draw.floats((count,), draw.choice(draw.dtype, torch.float32)),
        "iou_threshold": draw.choice(0.5, 0.25, 0.0),
        "max_output": draw.choice(None, 5, 200, 0),
    }


def _workload(device: torch.device, *, objects: int, count: int = 10_000) -> Arguments:
    """A detector's proposals: boxes that scatter round some objects in an image of about 1,000 pixels."""
    corners, extents = 1000 * torch.rand(objects, 2, device=device), 20 + 180 * torch.rand(objects, 2, device=device)
    boxes = torch.cat((corners, corners + extents), 1)[torch.arange(count, device=device) % objects]
    scores = torch.rand(count, device=device)
    return {"boxes": boxes + 4 * torch.randn_like(boxes), "scores": scores, "iou_threshold": 0.5}


_WORKLOADS = {"10000": partial(_workload, objects=10_000), "10000-clustered": partial(_workload, objects=100)}

CASES = (OpCase.of(ops.nms_padded, _sample, _WORKLOADS),)
