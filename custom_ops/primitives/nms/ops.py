"""Registration of non-maximum suppression."""

from torch import Tensor

from opweld.custom_ops.primitives.nms import launchers, reference
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import nms as fake

nms_padded = Op(fake.nms_padded, reference.nms_padded, launchers.nms_padded)


@composite
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression, as `torchvision.ops.nms`.

    It waits for the device, to learn the length of its result. `nms_padded` does not, so a CUDA graph can capture that.

    Args:
        boxes: [N, 4], as `(x1, y1, x2, y2)`, for N up to 2^19. Scratch memory is a bit for each pair. Overlaps of
            16-bit boxes are computed in float32, where torchvision subtracts in 16 bits.
        scores: [N].
        iou_threshold: A box is dropped if it overlaps a better, kept one by more. An overlap that rounds to the same
            float32, such as 3/10 against 0.3, is judged as torchvision judges it on that device: CUDA rounds the
            threshold, and a CPU does not.

    Returns:
        The int64 indices of the kept boxes, best first. Equal scores keep their order.
    """
    indices, _ = nms_padded(boxes, scores, iou_threshold)
    return indices[indices >= 0]
