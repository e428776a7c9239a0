"""Registration of non-maximum suppression."""

from torch import Tensor

from opweld.custom_ops.primitives.nms import launchers, reference
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import nms as fake

nms_padded = Op(fake.nms_padded, reference.nms_padded, launchers.nms_padded)


@composite
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The result's length is read back from the device, so a CUDA graph cannot hold this form."""
    indices, _ = nms_padded(boxes, scores, iou_threshold)
    return indices[indices >= 0]
