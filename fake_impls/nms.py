"""Non-maximum suppression."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, empty

# A bit for each pair of this many boxes takes 16 GiB.
MAX_BOXES = 2**19


def nms_padded(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression with a result of fixed size, which a CUDA graph can capture.

    `boxes`, `scores` and `iou_threshold` are those of `nms`.

    Returns:
        `(indices, count)`, both int64: `max_output` indices of kept boxes, best first and padded with -1, and their
        number as a tensor. By default there is an index for each box.
    """
    checks = Checks("nms", boxes.device)
    checks.tensor("boxes", boxes, shape=("boxes", 4))
    num_boxes = boxes.shape[0]
    # Boxes that a mask has picked are traced with a count that cannot be compared. The real call checks it.
    is_known = isinstance(num_boxes, int)
    checks.tensor("scores", scores, shape=(num_boxes if is_known else "boxes",))
    checks.not_negative("max_output", max_output)
    if is_known:
        checks.between("the number of boxes", num_boxes, 0, MAX_BOXES)
    return empty(boxes, (num_boxes if max_output is None else max_output,), torch.int64), empty(boxes, (), torch.int64)
