"""A program's share of a state: all its key channels, and some of its value channels."""

import triton
import triton.language as tl

from opweld.custom_ops.common.tiles import address_4d, load_float


@triton.jit
def share_of(
    heads: tl.tensor, VALUE_SIZE: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's sequence, head and first value channel. Neighbours read the same keys."""
    SHARES: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    program = tl.program_id(0)
    return program // SHARES // heads, program // SHARES % heads, program % SHARES * VALUES


@triton.jit
def load_state(
    states: tl.tuple, index: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Zeros if there are no `states`."""
    if states is None:
        state = tl.zeros(inside.shape, tl.float32)
    else:
        state = load_float(address_4d(states, index, head, keys, values), inside)
    return state


@triton.jit
def store_state(
    states: tl.tuple,
    index: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    state: tl.tensor,
) -> None:
    if states is not None:
        tl.store(address_4d(states, index, head, keys, values), state, inside)
