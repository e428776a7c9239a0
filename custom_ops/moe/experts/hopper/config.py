"""The constants of the experts' products by warpgroups."""

from dataclasses import dataclass
from typing import Literal

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64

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
