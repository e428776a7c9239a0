"""Tiles of block-sparse attention. Each divides the smallest block."""

import torch

from opweld.custom_ops.attention.flash.config import Problem, Tiles, forward_tiles


def listing_step(blocks: int) -> int:
    return 64 if blocks <= 64 else 256


def attention_tiles(problem: Problem) -> Tiles:
    if problem.gpu.is_hopper and problem.dtype != torch.float32 and problem.width == 128 and problem.q_len > 64:
        # Neighbouring programs read different keys, unlike the dense kernel's, so a tall tile spares L2.
        # Two programs share an SM, and one's softmax runs beside the other's matmuls.
        return Tiles(128, 64, 8, 3) if problem.mask_bytes else Tiles(128, 64, 4, 2)
    return forward_tiles(problem)
