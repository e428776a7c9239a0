"""Launches of the suppression kernels."""

import torch
from torch import Tensor

from opweld.custom_ops.primitives.nms import config, kernels
from opweld.custom_ops.primitives.nms.reference import float32_threshold, ranking
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.fake_impls.checks import empty


def nms_padded(
    outputs: tuple[Tensor, Tensor], boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None
) -> None:
    indices, count = outputs
    num_blocks = ceil_div(len(boxes), config.BLOCK)
    iou_masks = empty(boxes, (num_blocks * (num_blocks + 1) // 2, config.BLOCK), torch.int64)
    ranked, order = empty(boxes, (num_blocks, kernels.FIELDS.value, config.BLOCK), torch.float32), ranking(scores)
    shared = {"num_boxes": len(boxes), "BLOCK": config.BLOCK}
    launch(kernels.rank_boxes, num_blocks, boxes.device, ranked=ranked, boxes=strided(boxes), order=order, **shared)
    launch(
        kernels.nms_masks,
        num_blocks * num_blocks,
        boxes.device,
        iou_masks=iou_masks,
        ranked=ranked,
        iou_threshold=float32_threshold(iou_threshold, boxes.device),
        num_warps=config.MASK_WARPS,
        enable_fp_fusion=False,
        **shared,
    )
    programs = max(num_blocks, 1)  # Without boxes, one still writes the count and the padding.
    launch(
        kernels.nms_sweep,
        programs,
        boxes.device,
        indices=indices,
        count=count,
        tickets=boxes.new_zeros(1, dtype=torch.int32),
        keep_masks=boxes.new_zeros((programs, 2), dtype=torch.int64),
        iou_masks=iou_masks,
        order=order,
        max_output=len(indices),
        num_warps=config.SWEEP_WARPS,
        **shared,
    )
