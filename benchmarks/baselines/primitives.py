"""Baselines for the primitives: torch's own functions, eager and under Inductor, and torchvision's `nms`."""

import torch
import torch.nn.functional as F

from opweld.benchmarks.baselines.entrants import OURS, Function, Lineup, as_is, if_installed, under_inductor
from opweld.custom_ops.primitives.elementwise import reference as elementwise
from opweld.custom_ops.primitives.nms import reference as nms
from opweld.custom_ops.primitives.reduction import reference as reduction


def _eager_and_compiled(function: Function) -> Lineup:
    return {"ATen": as_is(function), "Inductor": under_inductor(function)}


# torchvision reads the result's length back from the device, so it is timed against the form that does too.
_TORCHVISION = if_installed("torchvision", "torchvision.ops:nms")
_NMS = {OURS: as_is(torch.ops.opweld.nms), **_TORCHVISION} if _TORCHVISION else {"plain torch": as_is(nms.nms_padded)}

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
