"""Rows too wide for one program, read from memory once.

Program i reduces chunk i and publishes two numbers. It then finishes chunk i - lag, which is still in L2, from the
numbers of all that row's chunks. As in a scan with decoupled look-back, a program waits only for earlier ones, which
publish before they wait, and the GPU starts programs in order. So they need not all be resident.

The two numbers share a 64-bit word, which needs no fence. The second is never negative, unless it is yet to come.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch
from opweld.fake_impls.checks import empty

_MINUS_ONE = tl.constexpr(-0x40800000 << 32)
_CLEARED_WORDS = 1024
# Between a chunk's two readings. With less, programs wait. With 6 MiB, some chunks have already left Hopper's L2.
LAG_BYTES = 3 << 20


def most_chunks(num_warps: int) -> int:
    """Of a row. Each thread awaits a word of its own, so all agree on when the last has come."""
    return 32 * num_warps


def lookback_arguments(like: Tensor, rows: int, chunks: int, chunk_bytes: int, num_warps: int) -> dict[str, Any]:
    """A launch takes `rows * chunks + lag` programs."""
    total = rows * chunks
    words, options = empty(like, (total,), torch.int64), pdl_options(device_info(like.device))
    launch(
        _clear, ceil_div(total, _CLEARED_WORDS), like.device, words=words, total=total, BLOCK=_CLEARED_WORDS, **options
    )
    lag = min(LAG_BYTES // chunk_bytes + chunks, total)
    return {"words": words, "lag": lag, "BLOCK_CHUNKS": most_chunks(num_warps)}


@triton.jit(do_not_specialize=["total"])
def _clear(words: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr, USE_GDC: tl.constexpr) -> None:
    gdc_wait_and_launch(USE_GDC)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + offs, tl.full((BLOCK,), _MINUS_ONE, tl.int64), offs < total)


@triton.jit
def publish(words: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    low, high = first.to(tl.uint32, bitcast=True), second.to(tl.int32, bitcast=True)
    tl.store(words + tl.program_id(0), high.to(tl.int64) << 32 | low.to(tl.int64), cache_modifier=".cg")


@triton.jit
def await_row(
    words: tl.tensor, row: tl.tensor, chunks: tl.tensor, BLOCK_CHUNKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two numbers of each of a row's chunks, and zeros past the last."""
    offs = tl.arange(0, BLOCK_CHUNKS)
    found = tl.load(words + row * chunks + offs, offs < chunks, 0, volatile=True)
    while tl.max((found == _MINUS_ONE).to(tl.int32)) != 0:
        found = tl.load(words + row * chunks + offs, offs < chunks, 0, volatile=True)
    return found.to(tl.int32).to(tl.float32, bitcast=True), (found >> 32).to(tl.int32).to(tl.float32, bitcast=True)
