"""Programmatic dependent launch (PDL): a kernel starts while the one before is finishing, and waits for its results.

A decode step is a chain of kernels of a few microseconds each, so the gaps between them are much of its time. Each
program of such a kernel calls `gdc_wait_and_launch` (grid dependency control) before it reads or writes any tensor.
Only one that can prove that no earlier kernel is still writing a tensor may read it before that.
"""

from typing import Any

import triton
import triton.language as tl

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as

PDL = Feature("programmatic dependent launch", "each kernel starts after the last has ended")
gdc_wait = PDL.get("triton.language.extra.cuda:gdc_wait")
gdc_launch_dependents = PDL.get("triton.language.extra.cuda:gdc_launch_dependents")


def pdl_options(gpu: DeviceInfo) -> dict[str, Any]:
    """The launch arguments of a kernel that calls `gdc_wait_and_launch(USE_GDC)`."""
    return {"USE_GDC": True, "launch_pdl": True} if gpu.has_pdl and PDL.is_on else {"USE_GDC": False}


@triton.jit
def _no_wait(USE_GDC: tl.constexpr) -> None:
    pass


@interpreted_as(_no_wait)
@triton.jit
def launch_next(USE_GDC: tl.constexpr) -> None:
    """Called before the wait, it lets the next kernel start beside the previous one. Its own wait covers both."""
    if USE_GDC:
        gdc_launch_dependents()


@interpreted_as(_no_wait)
@triton.jit
def wait_for_previous(USE_GDC: tl.constexpr) -> None:
    """A kernel that needs nothing of the previous one must still not end before it: the next waits for it alone."""
    if USE_GDC:
        gdc_wait()


@interpreted_as(_no_wait)
@triton.jit
def gdc_wait_and_launch(USE_GDC: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next kernel start."""
    if USE_GDC:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _no_prefetch(pointers: tl.tensor, USE_GDC: tl.constexpr) -> None:
    pass


@interpreted_as(_no_prefetch)
@triton.jit
def prefetch(pointers: tl.tensor, USE_GDC: tl.constexpr) -> None:
    """Start bringing the lines at `pointers` into L2, which is safe before the wait.

    A load would see stale data if the previous kernel wrote these lines. L2 is where that write lands too.
    """
    if USE_GDC:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_vector(vector: tl.tensor, size: tl.tensor, USE_GDC: tl.constexpr) -> None:
    """For a parameter that all programs read, such as a norm's gain. The first few ask for a part each."""
    start = tl.program_id(0) * 1024
    if start < size:
        prefetch(vector + tl.minimum(start + tl.arange(0, 64) * 16, size - 1), USE_GDC)
