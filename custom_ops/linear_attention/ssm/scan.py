"""The walk from chunk to chunk, with the state in registers. `chunks` has the symbols.

A head would give the GPU one program, so a sequence is cut into segments. A first launch finds what each segment adds
to the state, which takes one of a chunk's four products. In the second, a segment sums what those before it have added,
and walks on from there. So a forward pass stores only a few states.

Like the delta rule's, the walk works on transposes, with channels as rows and tokens as columns. The state is then
always the left operand, which the tensor cores take from registers.

The state's gradient makes the same walk in reverse, with y's gradient for x and C for B.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.tensor_cores import accumulate, awaited, score
from opweld.custom_ops.common.tiles import address_4d, load_tile
from opweld.custom_ops.common.varlen import find_seq_idx
from opweld.custom_ops.linear_attention.delta import reference
from opweld.custom_ops.linear_attention.delta.sequences import long_sequence_bounds, sequence_bounds
from opweld.custom_ops.linear_attention.delta.states import load_state, locate_state_tile, store_state
from opweld.custom_ops.linear_attention.ssm.chunks import DT, READ, WRITE, load_decays, load_factors
from opweld.custom_ops.linear_attention.varlen import load_bound

_LONG_SEQUENCE = tl.constexpr(reference.LONG_SEQUENCE)
_SIZES = ("num_seqs", "num_slots", "num_segments", "num_lanes", "segment_chunks", "T")


@triton.jit(do_not_specialize=["num_seqs", "T", "segment_tokens"])
def count_segments(
    cu_segments: tl.tensor,
    cu_seqlens: tl.tensor,
    num_seqs: tl.tensor,
    T: tl.tensor,
    segment_tokens: tl.tensor,
    BLOCK_S: tl.constexpr,
    ONLY_LONG: tl.constexpr,
) -> None:
    """The bounds of each varlen sequence's segments. Outside an update, an empty one has a segment for its state."""
    total = tl.zeros((), tl.int32)
    tl.store(cu_segments, total)
    for start_n in range(0, num_seqs, BLOCK_S):
        offs_n = start_n + tl.arange(0, BLOCK_S)
        mask = offs_n < num_seqs
        lengths = load_bound(cu_seqlens, offs_n + 1, T, mask) - load_bound(cu_seqlens, offs_n, T, mask)
        has_any = mask & (lengths >= _LONG_SEQUENCE) if ONLY_LONG else mask
        counts = tl.where(has_any, tl.maximum(tl.cdiv(lengths, segment_tokens), 1), 0)
        tl.store(cu_segments + 1 + offs_n, total + tl.cumsum(counts), mask)
        total += tl.sum(counts)


@triton.jit(do_not_specialize=_SIZES)
def segment_states(
    added: tl.tensor,
    added_decays: tl.tensor,
    h0: tl.tuple,
    x: tl.tuple,
    B: tl.tuple,
    factors: tl.tensor,
    state_indices: tl.tensor,
    cu_seqlens: tl.tensor,
    cu_segments: tl.tensor,
    num_seqs: tl.tensor,
    num_slots: tl.tensor,
    num_segments: tl.tensor,
    num_lanes: tl.tensor,
    segment_chunks: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    ONLY_LONG: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Gives each segment what the one before it adds to the state, and by how much that one decays it.

    A sequence's first segment gets a copy of the initial state, which the last may then overwrite.
    """
    lane, i_h, start_p = locate_state_tile(H, P, BLOCK_P)
    offs_p, offs_n = start_p + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_p < P) & (offs_n < N)
    end, stride = _turns(lane, cu_segments, num_seqs, num_segments, num_lanes)
    for i_s in range(lane, end, stride):
        i_n, rank, count = _locate_segment(i_s, cu_segments, num_seqs, num_segments)
        if count > 1:
            slot, in_pool = _locate_slot(i_n, state_indices, num_slots)
            b_h = load_state(h0, slot, i_h, offs_p, offs_n, mask & (in_pool & (rank == 0)))
            b_h, decay = _walk(
                b_h, None, None, x, B, None, None, factors, cu_seqlens, i_n, rank - 1, i_h, start_p, segment_chunks,
                T, H, G, P, N, BLOCK_T, NUM_STAGES, PRECISION, ONLY_LONG, REVERSE,
            )  # fmt: skip
            own = tl.cast(i_s, tl.int64) * H + i_h
            tl.store(added + own * (P * N) + (offs_p * N + offs_n), b_h, mask)
            tl.store(added_decays + own, decay, start_p == 0)


@triton.jit(do_not_specialize=_SIZES)
def chunk_scan(
    y: tl.tuple,
    h: tl.tuple,
    ht: tl.tuple,
    added: tl.tensor,
    added_decays: tl.tensor,
    h0: tl.tuple,
    x: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    D: tl.tensor,
    factors: tl.tensor,
    state_indices: tl.tensor,
    cu_seqlens: tl.tensor,
    cu_segments: tl.tensor,
    num_seqs: tl.tensor,
    num_slots: tl.tensor,
    num_segments: tl.tensor,
    num_lanes: tl.tensor,
    segment_chunks: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    ONLY_LONG: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Fills those that it is given of `y`, the chunks' entering states `h`, and the final states `ht`, which may be h0.

    Where no sequence can have two segments, there is no `added`.
    """
    lane, i_h, start_p = locate_state_tile(H, P, BLOCK_P)
    offs_p, offs_n = start_p + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_p < P) & (offs_n < N)
    end, stride = _turns(lane, cu_segments, num_seqs, num_segments, num_lanes)
    for i_s in range(lane, end, stride):
        i_n, rank, count = _locate_segment(i_s, cu_segments, num_seqs, num_segments)
        slot, in_pool = _locate_slot(i_n, state_indices, num_slots)
        b_h = load_state(h0, slot, i_h, offs_p, offs_n, mask & (in_pool & (count == 1)))
        if added is not None:
            for before in range(tl.where(count > 1, rank + 1, 0)):
                place = tl.cast(i_s - rank + before, tl.int64) * H + i_h
                b_added = tl.load(added + place * (P * N) + (offs_p * N + offs_n), mask, 0.0)
                b_h = b_h * tl.load(added_decays + place) + b_added
        b_h = _walk(
            b_h, y, h, x, B, C, D, factors, cu_seqlens, i_n, rank, i_h, start_p, segment_chunks,
            T, H, G, P, N, BLOCK_T, NUM_STAGES, PRECISION, ONLY_LONG, REVERSE,
        )[0]  # fmt: skip
        store_state(ht, slot, i_h, offs_p, offs_n, mask & (in_pool & (rank == count - 1)), b_h)


@triton.jit
def _turns(
    lane: tl.tensor, cu_segments: tl.tensor, num_seqs: tl.tensor, num_segments: tl.tensor, num_lanes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The end and the stride of a lane's segments. In a dense batch it has one.

    It would be slow to start programs for each varlen segment that there might have been.
    """
    if cu_segments is None:
        end, stride = lane + 1, 1
    else:
        end, stride = tl.minimum(tl.load(cu_segments + num_seqs), num_segments), num_lanes
    return end, stride


@triton.jit
def _locate_segment(
    i_s: tl.tensor, cu_segments: tl.tensor, num_seqs: tl.tensor, num_segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its sequence, its rank among that one's segments in the order of the walk, and their number."""
    if cu_segments is None:
        count = num_segments // num_seqs
        i_n, rank = i_s // count, i_s % count
    else:
        i_n = find_seq_idx(cu_segments, num_seqs, i_s)
        first = tl.load(cu_segments + i_n)
        rank, count = i_s - first, tl.load(cu_segments + i_n + 1) - first
    return i_n, rank, count


@triton.jit
def _locate_slot(i_n: tl.tensor, state_indices: tl.tensor, num_slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slot = i_n if state_indices is None else tl.load(state_indices + i_n)
    return slot, (slot >= 0) & (slot < num_slots)


@triton.jit
def _walk(
    b_h: tl.tensor,
    y: tl.tuple,
    h: tl.tuple,
    x: tl.tuple,
    B: tl.tuple,
    C: tl.tuple,
    D: tl.tensor,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    i_n: tl.tensor,
    rank: tl.tensor,
    i_h: tl.tensor,
    start_p: tl.tensor,
    segment_chunks: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    ONLY_LONG: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state after a segment's chunks, and their decay. The rank -1 has none."""
    BLOCK_P: tl.constexpr = b_h.shape[0]
    BLOCK_N: tl.constexpr = b_h.shape[1]
    if ONLY_LONG:
        i_b, bos, eos, boh = long_sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    else:
        i_b, bos, eos, boh = sequence_bounds(i_n, cu_seqlens, T, BLOCK_T)
    offs_p, offs_n = start_p + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_N)[None, :]
    s, t = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_T)[None, :]
    b_D = 0.0 if D is None else tl.load(D + i_h).to(tl.float32)
    num_chunks, done = tl.cdiv(eos - bos, BLOCK_T), rank * segment_chunks

    decay = tl.full((), 1.0, tl.float32)
    for step in tl.range(tl.where(rank < 0, 0, tl.minimum(num_chunks - done, segment_chunks)), num_stages=NUM_STAGES):
        i_t = num_chunks - 1 - done - step if REVERSE else done + step
        i_c, start_t = boh + i_t, bos + i_t * BLOCK_T
        chunk_decay = load_factors(factors, i_c, i_h, BLOCK_T - 1, H, READ, BLOCK_T)
        b_B = load_tile(B, i_b, i_h // G, start_t, 0, eos, N, BLOCK_T, BLOCK_N)
        b_x = load_tile(x, i_b, i_h, start_t, start_p, eos, P, BLOCK_T, BLOCK_P).T

        store_state(h, i_c, i_h, offs_p, offs_n, (offs_p < P) & (offs_n < N), b_h)
        if y is not None:
            b_C = load_tile(C, i_b, i_h // G, start_t, 0, eos, N, BLOCK_T, BLOCK_N)
            weights = score(b_B, b_C, PRECISION) * load_decays(factors, i_c, i_h, s, t, H, BLOCK_T)
            weights = tl.where(s <= t, weights * load_factors(factors, i_c, i_h, s, H, DT, BLOCK_T), 0.0)
            weights = weights.to(b_x.dtype)
            b_y = score(b_h.to(b_x.dtype), b_C, PRECISION) * load_factors(factors, i_c, i_h, t, H, READ, BLOCK_T)
            if D is not None:
                b_y += b_x * b_D
            b_y = accumulate(b_x, weights, PRECISION, b_y)
            tl.store(address_4d(y, i_b, i_h, start_t + t, offs_p), b_y, (start_t + t < eos) & (offs_p < P))
        b_written = b_x * load_factors(factors, i_c, i_h, t, H, READ if REVERSE else WRITE, BLOCK_T)
        b_h = awaited(accumulate(b_written.to(b_x.dtype), b_B, PRECISION, b_h * chunk_decay))
        decay *= chunk_decay
    return b_h, decay
