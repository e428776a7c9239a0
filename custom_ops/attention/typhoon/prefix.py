"""Flash attention over the expanded prefix, in which a head's queries are the sequences of the batch.

A key is read as a front and a back part, each a power of two wide, so that 192 channels do not cost 256.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.block_sparse.block_list import load_length
from opweld.custom_ops.common.numerics import LN_2
from opweld.custom_ops.common.online_softmax import absorb_last_tile, absorb_tile, empty_state, finalize
from opweld.custom_ops.common.split_kv import split_keys, store_stats
from opweld.custom_ops.common.tensor_cores import score
from opweld.custom_ops.common.tiles import load_tile, store_tile


@triton.jit
def _load_parts(
    front: tl.tuple,
    back: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    return (
        load_tile(front, 0, head, start, 0, length, SIZE, BLOCK, FRONT),
        load_tile(back, 0, head, start, FRONT, length, SIZE, BLOCK, BACK),
    )


@triton.jit
def _multiply_parts(queries: tl.tuple, keys: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    return score(queries[1], keys[1], PRECISION, score(queries[0], keys[0], PRECISION))


@triton.jit(do_not_specialize=["batch", "capacity", "num_splits"])
def attend_to_prefix(
    out: tl.tuple,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_stats: tl.tensor,
    q_front: tl.tuple,
    q_back: tl.tuple,
    k_front: tl.tuple,
    k_back: tl.tuple,
    v: tl.tuple,
    lengths: tl.tuple,
    batch: tl.tensor,
    capacity: tl.tensor,
    num_splits: tl.tensor,
    score_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Programs that read the same keys are neighbours, so that the prefix comes from memory once."""
    num_m_blocks = tl.cdiv(batch, BLOCK_M)
    start_m = tl.program_id(0) % num_m_blocks * BLOCK_M
    head, split = tl.program_id(0) // num_m_blocks // num_splits, tl.program_id(0) // num_m_blocks % num_splits
    length = load_length(lengths, 0, capacity)
    begin, end = split_keys(0, length, split, num_splits, BLOCK_N)
    end = tl.maximum(end, begin)
    full_end = end // BLOCK_N * BLOCK_N

    queries = _load_parts(q_front, q_back, head, start_m, batch, HEAD_SIZE, BLOCK_M, FRONT, BACK)
    state = empty_state(BLOCK_M, VALUE_SIZE_PADDED)
    for start_n in range(begin, full_end, BLOCK_N):
        keys = _load_parts(k_front, k_back, head, start_n, length, HEAD_SIZE, BLOCK_N, FRONT, BACK)
        qk = _multiply_parts(queries, keys, PRECISION)
        values = load_tile(v, 0, head, start_n, 0, length, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
        state = absorb_tile(state, qk, score_scale, None, values, PRECISION)
    if full_end < end:
        keys = _load_parts(k_front, k_back, head, full_end, length, HEAD_SIZE, BLOCK_N, FRONT, BACK)
        qk = _multiply_parts(queries, keys, PRECISION)
        values = load_tile(v, 0, head, full_end, 0, length, VALUE_SIZE, BLOCK_N, VALUE_SIZE_PADDED)
        state = absorb_last_tile(state, qk, score_scale, None, values, end - full_end, PRECISION)

    offs_m = start_m + tl.arange(0, BLOCK_M)
    flat_rows = head.to(tl.int64) * batch + offs_m
    if partial_out is None:
        result, row_lse = finalize(state)
        store_tile(out, 0, head, start_m, batch, VALUE_SIZE, result)
        tl.store(lse + flat_rows, row_lse, offs_m < batch)
    else:
        row_max, row_sum, acc = state
        first_row = partial_out + (head.to(tl.int64) * batch * num_splits + split) * VALUE_SIZE
        store_tile((first_row, 0, 0, num_splits * VALUE_SIZE, 1), 0, 0, start_m, batch, VALUE_SIZE, acc)
        store_stats(partial_stats, flat_rows, split, num_splits, (row_max * LN_2, row_sum), offs_m < batch)
