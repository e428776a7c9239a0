"""Flash attention over the expanded prefix, in which a head's queries are the sequences of the batch.

A key is read as a front and a back part, each a power of two wide, so that 192 channels do not cost 256.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.block_sparse.plan import load_length
from opweld.custom_ops.common.numerics import LN_2
from opweld.custom_ops.common.online_softmax import absorb_last_tile, absorb_tile, empty_state, finalize
from opweld.custom_ops.common.tensor_cores import score
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit
def _load_parts(
    front: tl.tuple,
    back: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    return (
        load_tile(front, 0, head, first, 0, length, SIZE, ROWS, FRONT),
        load_tile(back, 0, head, first, FRONT, length, SIZE, ROWS, BACK),
    )


@triton.jit
def _multiply_parts(queries: tl.tuple, keys: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    return score(queries[1], keys[1], PRECISION, score(queries[0], keys[0], PRECISION))


@triton.jit(do_not_specialize=["batch", "capacity", "splits"])
def attend_to_prefix(
    out: tl.tuple,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    q_front: tl.tuple,
    q_back: tl.tuple,
    k_front: tl.tuple,
    k_back: tl.tuple,
    v: tl.tuple,
    lengths: tl.tuple,
    batch: tl.tensor,
    capacity: tl.tensor,
    splits: tl.tensor,
    score_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Programs that read the same keys are neighbours, so that the prefix comes from memory once."""
    tiles = tl.cdiv(batch, ROWS)
    first = tl.program_id(0) % tiles * ROWS
    head, split = tl.program_id(0) // tiles // splits, tl.program_id(0) // tiles % splits
    length = load_length(lengths, 0, capacity)
    share = tl.cdiv(tl.cdiv(length, KEYS), splits) * KEYS
    begin = split * share
    end = tl.maximum(tl.minimum(begin + share, length), begin)
    whole = end // KEYS * KEYS

    queries = _load_parts(q_front, q_back, head, first, batch, HEAD_SIZE, ROWS, FRONT, BACK)
    state = empty_state(ROWS, PADDED_VALUE)
    for start in range(begin, whole, KEYS):
        keys = _load_parts(k_front, k_back, head, start, length, HEAD_SIZE, KEYS, FRONT, BACK)
        products = _multiply_parts(queries, keys, PRECISION)
        values = load_tile(v, 0, head, start, 0, length, VALUE_SIZE, KEYS, PADDED_VALUE)
        state = absorb_tile(state, products, score_scale, None, values, PRECISION)
    if whole < end:
        keys = _load_parts(k_front, k_back, head, whole, length, HEAD_SIZE, KEYS, FRONT, BACK)
        products = _multiply_parts(queries, keys, PRECISION)
        values = load_tile(v, 0, head, whole, 0, length, VALUE_SIZE, KEYS, PADDED_VALUE)
        state = absorb_last_tile(state, products, score_scale, None, values, end - whole, PRECISION)

    rows = first + tl.arange(0, ROWS)
    flat_rows = head.to(tl.int64) * batch + rows
    if partial_sums is None:
        result, log_total = finalize(state)
        store_tile(out, 0, head, first, batch, VALUE_SIZE, result)
        tl.store(lse + flat_rows, log_total, rows < batch)
    else:
        top, total, weighted = state
        sums = (partial_sums + (head.to(tl.int64) * batch * splits + split) * VALUE_SIZE, 0, 0, splits * VALUE_SIZE, 1)
        store_tile(sums, 0, 0, first, batch, VALUE_SIZE, weighted)
        tl.store(partial_states + 2 * flat_rows * splits + split, top * LN_2, rows < batch)
        tl.store(partial_states + (2 * flat_rows + 1) * splits + split, total, rows < batch)
