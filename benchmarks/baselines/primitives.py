"""Peers of the primitives: torch's own functions, eager and under Inductor, and torchvision's `nms`."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.baselines.entrants import OURS, Function, Lineup, as_is, under_inductor
from opweld.custom_ops.primitives.elementwise import reference as elementwise
from opweld.custom_ops.primitives.nms import reference as nms
from opweld.custom_ops.primitives.reduction import reference as reduction


def _eager_and_compiled(function: Function) -> Lineup:
    return {"ATen": as_is(function), "Inductor": under_inductor(function)}


def _torchvision_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    import torchvision

    return torchvision.ops.nms(boxes, scores, iou_threshold)


# torchvision reads the result's length back from the device, so it is timed against the form that does too.
_NMS: Lineup = (
    {OURS: as_is(torch.ops.opweld.nms), "torchvision": as_is(_torchvision_nms)}
    if importlib.util.find_spec("torchvision")
    else {"plain torch": as_is(nms.nms_padded)}
)

LINEUPS: dict[str, Lineup] = {
    "add": _eager_and_compiled(elementwise.add),
    "activation": _eager_and_compiled(elementwise.activation),
    "transpose": _eager_and_compiled(elementwise.transpose),
    "softmax": _eager_and_compiled(torch.softmax),
    "embedding": _eager_and_compiled(F.embedding),
    "sum": _eager_and_compiled(torch.sum),
    "dot": {"cuBLAS": as_is(torch.dot), "Inductor": under_inductor(reduction.dot)},
    # Eager torch has no sums of FP8, and no dot products of bytes.
    **{f"sum:1GiB-{name}": {"Inductor": under_inductor(reduction.sum)} for name in ("e4m3", "e5m2")},
    **{f"dot:1GiB-{name}": {"Inductor": under_inductor(reduction.dot)} for name in ("e4m3", "e5m2", "int8")},
    "nms_padded": _NMS,
}
