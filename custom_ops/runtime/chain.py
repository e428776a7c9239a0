"""Programmatic dependent launch: a kernel starts while the one before it is finishing, and waits only for its results.

A decode step is a chain of kernels of a few microseconds each, so the gaps between them are much of its time. Each
program of a chained kernel calls `follow` before it reads or writes any tensor.
"""

from typing import Any

import triton
import triton.language as tl

from opweld.custom_ops.runtime.card import Card
from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

CHAINING = Feature("programmatic dependent launch", "each kernel starts after the last has ended")
gdc_wait = CHAINING.get("triton.language.extra.cuda:gdc_wait")
gdc_launch_dependents = CHAINING.get("triton.language.extra.cuda:gdc_launch_dependents")


def chained(card: Card) -> dict[str, Any]:
    """The launch arguments of a kernel that calls `follow(CHAINED)`."""
    return {"CHAINED": True, "launch_pdl": True} if card.chains_launches and CHAINING.is_on else {"CHAINED": False}


@triton.jit
def _follow_in_order(CHAINED: tl.constexpr) -> None:
    pass


@interpreted_as(_follow_in_order)
@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next kernel start."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _no_prefetch(pointers: tl.tensor, CHAINED: tl.constexpr) -> None:
    pass


@interpreted_as(_no_prefetch)
@triton.jit
def prefetch(pointers: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start bringing the lines at `pointers` into L2, which is the one access that may come before `follow`.

    A load would see stale data if the previous kernel wrote these lines. L2 is where that write lands too.
    """
    if CHAINED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
