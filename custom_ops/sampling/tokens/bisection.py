"""The steps of a search for the highest key at which the masses of the keys from there up reach a target.

Each step tries a pivot, and moves one bound past it to the nearest key. So the steps go by the number of distinct keys,
which is small for 16-bit logits, and not by the bits of a float.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def pivot_between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Above `low`, even if the two are neighbours."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def partition(keys: tl.tensor, masses: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each lane: its mass from the pivot up, its lowest key there, and its highest key below."""
    is_up = keys >= pivot
    return tl.where(is_up, masses, 0), tl.where(is_up, keys, INFINITY), tl.where(is_up, -INFINITY, keys)


@triton.jit
def merge(
    mass: tl.tensor, up: tl.tensor, down: tl.tensor, other_mass: tl.tensor, other_up: tl.tensor, other_down: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return mass + other_mass, tl.minimum(up, other_up), tl.maximum(down, other_down)


@triton.jit
def _merge_apart(mass: tl.tensor, up: tl.tensor, down: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.sum(mass, 0), tl.min(up, 0), tl.max(down, 0)


@interpreted_as(_merge_apart)
@triton.jit
def merge_lanes(mass: tl.tensor, up: tl.tensor, down: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One reduction has a third of the barriers of three. The interpreter would run it an element at a time."""
    return tl.reduce((mass, up, down), 0, merge)
