"""Tiles of block-sparse attention. Each divides the smallest block."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.attention.flash.config import Problem, forward_tiles

BLOCKS_PER_PLANNING_STEP = 256


@dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    warps: int
    stages: int
    most_registers: int | None = None


def attention_tiles(problem: Problem) -> Tiles:
    if problem.gpu.is_hopper and problem.dtype != torch.float32 and problem.width == 128 and problem.q_len > 64:
        # Neighbouring programs read different keys, unlike the dense kernel's, so a tall tile spares L2.
        # With 128 registers two programs share a multiprocessor, and one's softmax runs beside the other's products.
        return Tiles(128, 64, 8, 3) if problem.mask_bytes else Tiles(128, 64, 8, 2, most_registers=128)
    dense = forward_tiles(problem)
    return Tiles(dense.queries, dense.keys, dense.warps, dense.stages)
