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
    blocks = ceil_div(len(boxes), config.BLOCK)
    overlaps = empty(boxes, (blocks * (blocks + 1) // 2, config.BLOCK), torch.int64)
    ranked, order = empty(boxes, (blocks, kernels.FIELDS.value, config.BLOCK), torch.float32), ranking(scores)
    shared = {"box_count": len(boxes), "BLOCK": config.BLOCK}
    launch(kernels.rank_boxes, blocks, boxes.device, ranked=ranked, boxes=strided(boxes), order=order, **shared)
    launch(
        kernels.mark_overlaps,
        blocks * blocks,
        boxes.device,
        overlaps=overlaps,
        ranked=ranked,
        threshold=float32_threshold(iou_threshold, boxes.device),
        num_warps=config.MARK_WARPS,
        enable_fp_fusion=False,
        **shared,
    )
    programs = max(blocks, 1)  # Without boxes, one still writes the count and the padding.
    launch(
        kernels.sweep,
        programs,
        boxes.device,
        indices=indices,
        count=count,
        tickets=boxes.new_zeros(1, dtype=torch.int32),
        verdicts=boxes.new_zeros((programs, 2), dtype=torch.int64),
        overlaps=overlaps,
        order=order,
        capacity=len(indices),
        num_warps=config.SWEEP_WARPS,
        **shared,
    )
