"""The constants of the experts' products by warpgroups."""

from dataclasses import dataclass
from typing import Literal

BLOCK_M, BLOCK_N = 128, 256

Form = Literal["plain", "halves", "interleaved", "derivative", "outer"]
"""A gated product is named for where its weight has the gate. An outer one sums over each expert's rows."""


@dataclass(frozen=True)
class Tiling:
    form: Form
    experts: int
    n: int
    """The sums in a row. A gate and its up layer have one each."""
    depth: int
    """K, or M if the product is an outer one."""
    transposed: bool
    """Whether the right operand is contiguous along N."""
    block_k: int
    stages: int
    group_m: int
    ahead: int = 0
    prefetches: bool = True


def pipeline_of(form: Form) -> tuple[int, int, int]:
    """`block_k`, `stages` and `group_m`. An outer product pads each expert's rows to a step, so its steps are short."""
    return (32, 8, 1) if form == "outer" else (64, 4, 8)
