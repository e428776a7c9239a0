"""A program's tile of a state: all its key channels, and some of its value channels."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_4d, load_float


@triton.jit
def locate_state_tile(HV: tl.tensor, V: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's sequence, head and first value channel. Neighbours read the same keys."""
    NV: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    pid = tl.program_id(0)
    return pid // NV // HV, pid // NV % HV, pid % NV * BLOCK_V


@triton.jit
def load_state(
    h: tl.tuple, i_n: tl.tensor, i_h: tl.tensor, offs_k: tl.tensor, offs_v: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Zeros if there is no `h`."""
    return tl.zeros(mask.shape, tl.float32) if h is None else load_float(address_4d(h, i_n, i_h, offs_k, offs_v), mask)


@triton.jit
def store_state(
    h: tl.tuple, i_n: tl.tensor, i_h: tl.tensor, offs_k: tl.tensor, offs_v: tl.tensor, mask: tl.tensor, b_h: tl.tensor
) -> None:
    if h is not None:
        tl.store(address_4d(h, i_n, i_h, offs_k, offs_v), b_h, mask)
