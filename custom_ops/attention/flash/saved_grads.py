"""Backward through scratch memory, where that is quicker than computing the scores again for each gradient.

Some heads at a time, `ds` is saved as [heads, blocks of 128 queries, keys, 128]. A gradient is then a plain product,
and still has one program for each result. Wide heads save `p` too, and take all three gradients so. Narrow ones on
Hopper take dQ so, from the `ds` that the kernel of dK has anyway. Tiles outside the local window are never touched.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.attention.flash import config
from opweld.custom_ops.attention.flash.backward import compute_ds, recompute_p
from opweld.custom_ops.attention.flash.block_list import SUMMARY_BLOCK, load_shifts
from opweld.custom_ops.attention.flash.call import Call, padded_width, uses_tma
from opweld.custom_ops.attention.flash.dropout import find_words
from opweld.custom_ops.attention.flash.forward import RUN_TIME_SIZES
from opweld.custom_ops.attention.flash.preprocess import row_state
from opweld.custom_ops.attention.flash.scores import load_alibi
from opweld.custom_ops.attention.flash.split_d import dot_split_d, split_d_idx
from opweld.custom_ops.attention.flash.tile_scheduler import schedule_program
from opweld.custom_ops.common.dropout import is_kept, load_words
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.common.tiles import address_4d, load_tile, tile_source
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.fake_impls.checks import empty
from opweld.fake_impls.flash import summary_blocks

_BLOCK = SUMMARY_BLOCK.value
_GROUP_M = tl.constexpr(8)
_WINDOW = ("q_len", "k_len", "min_diag", "max_diag", "heads", "num_queries_per_kv")


def allocate(q: Tensor, k: Tensor, heads: int) -> Tensor:
    return empty(q, (heads, summary_blocks(q.shape[2]), summary_blocks(k.shape[2]) * _BLOCK, _BLOCK))


@triton.jit
def saved_offset(
    head: tl.tensor, start_m: tl.tensor, start_n: tl.tensor, q_len: tl.tensor, k_len: tl.tensor
) -> tl.tensor:
    """Of a tile's corner. The scratch memory is small enough for 32 bits."""
    block = head * tl.cdiv(q_len, SUMMARY_BLOCK) + start_m // SUMMARY_BLOCK
    row = block * tl.cdiv(k_len, SUMMARY_BLOCK) * SUMMARY_BLOCK + start_n
    return tl.multiple_of(row * SUMMARY_BLOCK + start_m % SUMMARY_BLOCK, 32)


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_head"])
def score_gradients(
    saved_p: tl.tensor,
    saved_ds: tl.tensor,
    state: tl.tensor,
    grad_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    mask_fill: tl.tensor,
    summary: tl.tuple,
    slopes: tl.tuple,
    first_head: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    noise: tl.tensor,
    drop_below: tl.tensor,
    keep_scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program saves one tile of each, for wide heads. `first_head` counts across the batch."""
    num_m_blocks = tl.cdiv(q_len, SUMMARY_BLOCK) * (SUMMARY_BLOCK // BLOCK_M)
    num_n_blocks = tl.cdiv(k_len, SUMMARY_BLOCK) * (SUMMARY_BLOCK // BLOCK_N)
    saved_head, tile = (
        tl.program_id(0) // (num_m_blocks * num_n_blocks),
        tl.program_id(0) % (num_m_blocks * num_n_blocks),
    )
    m_block, n_block = grouped_tile(tile, num_m_blocks, num_n_blocks, _GROUP_M)
    start_m, start_n, extent = m_block * BLOCK_M, n_block * BLOCK_N, (q_len, k_len, min_diag, max_diag)
    diagonal = (start_n // SUMMARY_BLOCK - start_m // SUMMARY_BLOCK) * SUMMARY_BLOCK
    if (diagonal + SUMMARY_BLOCK <= min_diag) | (diagonal - SUMMARY_BLOCK >= max_diag):
        return
    flat_head = first_head + saved_head
    batch, head = flat_head // heads, flat_head % heads
    by_query, by_key = (batch, head, start_m, q_len), (batch, head // num_queries_per_kv, start_n, k_len)
    offs_m, offs_n = start_m + tl.arange(0, BLOCK_M), start_n + tl.arange(0, BLOCK_N)
    lse_ptr, delta_ptr = row_state(state, flat_head, q_len, None)
    lse, delta = tl.load(lse_ptr + offs_m)[None, :], tl.load(delta_ptr + offs_m)[None, :]

    qk = dot_split_d(k, by_key, q, by_query, BLOCK_N, BLOCK_M, HEAD_SIZE, HEAD_SIZE_PADDED, PRECISION)
    dp = dot_split_d(v, by_key, grad_out, by_query, BLOCK_N, BLOCK_M, VALUE_SIZE, VALUE_SIZE_PADDED, PRECISION)
    p, capped, live = recompute_p(
        qk, lse, score_scale, cap_scale, load_alibi(slopes, batch, head, start_n, extent, True, BOTTOM_RIGHT), mask,
        mask_fill, load_shifts(summary, batch, head, offs_m[None, :], extent), batch, head, offs_m[None, :],
        offs_n[:, None], extent, saved_p.dtype.element_ty, True,
    )  # fmt: skip
    used = p
    if noise is not None:
        query_noise, key_noise = find_words(noise, flat_head, (q_len, k_len), None, None)
        kept = is_kept(load_words(key_noise, offs_n, k_len), load_words(query_noise, offs_m, q_len), drop_below)
        used, dp = tl.where(kept, p, 0.0), tl.where(kept, dp * keep_scale, 0.0)
    within = tl.arange(0, BLOCK_N)[:, None] * SUMMARY_BLOCK + tl.arange(0, BLOCK_M)[None, :]
    offs = saved_offset(saved_head, start_m, start_n, q_len, k_len) + within
    tl.store(saved_p + offs, used)
    tl.store(saved_ds + offs, compute_ds(p, dp, delta, capped, live, cap_scale, mask_fill, True))


@triton.jit(do_not_specialize=[*RUN_TIME_SIZES, "first_head", "heads_per_split"])
def saved_product(
    out: tl.tuple,
    saved: tl.tuple,
    operand: tl.tuple,
    counters: tl.tuple,
    first_head: tl.tensor,
    heads_per_split: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    min_diag: tl.tensor,
    max_diag: tl.tensor,
    heads: tl.tensor,
    num_queries_per_kv: tl.tensor,
    l2_swizzle: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program sums for 128 queries over their keys, or for 128 keys over the queries of `heads_per_split` heads.

    With `counters`, it follows the kernel of dK. It resets those for the next heads, and undoes the order in which that
    kernel's threads hold the queries.
    """
    SPLIT_D: tl.constexpr = (SIZE + BLOCK_D - 1) // BLOCK_D
    own_len, length = (k_len, q_len) if OWNS_KEYS else (q_len, k_len)
    if OWNS_KEYS:
        min_diag, max_diag = -max_diag, -min_diag
    num_blocks, start_d = tl.cdiv(own_len, SUMMARY_BLOCK), split_d_idx(SPLIT_D) * BLOCK_D
    split, rank = schedule_program(num_blocks, l2_swizzle, SPLIT_D)
    own_start, saved_head = (rank if OWNS_KEYS else num_blocks - 1 - rank) * SUMMARY_BLOCK, split * heads_per_split
    batch, head = (first_head + saved_head) // heads, (first_head + saved_head) % heads
    begin = tl.maximum(own_start + min_diag, 0) // SUMMARY_BLOCK * SUMMARY_BLOCK
    steps = tl.cdiv(tl.maximum(tl.minimum(own_start + SUMMARY_BLOCK + max_diag, length) - begin, 0), BLOCK_K)
    gdc_wait_and_launch(USE_GDC)

    acc = tl.zeros((SUMMARY_BLOCK, BLOCK_D), tl.float32)
    for step in range(steps * heads_per_split):
        if OWNS_KEYS:
            later, start = step // steps, begin + step % steps * BLOCK_K
            block, column = start // SUMMARY_BLOCK, tl.multiple_of(start % SUMMARY_BLOCK, BLOCK_K)
            left = load_tile(
                saved, saved_head + later, block, own_start, column, k_len, SUMMARY_BLOCK, SUMMARY_BLOCK, BLOCK_K
            )
            right = load_tile(operand, batch, head + later, start, start_d, q_len, SIZE, BLOCK_K, BLOCK_D)
        else:
            block, start = own_start // SUMMARY_BLOCK, begin + step * BLOCK_K
            left = load_tile(saved, saved_head, block, start, 0, k_len, SUMMARY_BLOCK, BLOCK_K, SUMMARY_BLOCK).T
            right = load_tile(operand, batch, head // num_queries_per_kv, start, start_d, k_len, SIZE, BLOCK_K, BLOCK_D)
        acc = tl.dot(left, right, acc)

    offs, offs_d = tl.arange(0, SUMMARY_BLOCK)[:, None], start_d + tl.arange(0, BLOCK_D)[None, :]
    if counters is not None:
        offs = offs & ~30 | (offs & 6) << 2 | (offs & 24) >> 2
        for INDEX in tl.static_range(len(counters)):
            tl.store(counters[INDEX], 0, tl.program_id(0) == 0)
    pointers = address_4d(out, batch, head // heads_per_split, own_start + offs, offs_d)
    tl.store(pointers, acc * scale, (own_start + offs < own_len) & (offs_d < SIZE))


def save_scores(
    saved: tuple[Tensor, Tensor], call: Call, heads: range, state: Tensor, grad_out: Tensor, *operands: Tensor
) -> None:
    (q, k, v), tiles = operands, config.saved_score_tiles(call.problem)
    launch(
        score_gradients,
        len(heads) * saved[0][0].numel() // (tiles.block_m * tiles.block_n),
        call.device,
        saved_p=saved[0],
        saved_ds=saved[1],
        state=state,
        first_head=heads.start,
        **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
        **{name: value for name, value in call.arguments.items() if name not in ("bounds", "segments")},
    )


def multiply_for_queries(
    grad_q: Tensor, call: Call, heads: range, saved: Tensor, k: Tensor, counters: tuple[Tensor, ...] | None
) -> None:
    _multiply(grad_q, call, heads, saved, k, 1, counters=counters, scale=call.scale, OWNS_KEYS=False)


def multiply_for_keys(grad: Tensor, call: Call, heads: range, saved: Tensor, operand: Tensor, scale: float) -> None:
    """`grad` has a head for each split of the query heads."""
    heads_per_split = operand.shape[1] // grad.shape[1]
    _multiply(grad, call, heads, saved, operand, heads_per_split, counters=None, scale=scale, OWNS_KEYS=True)


def _multiply(
    out: Tensor, call: Call, heads: range, saved: Tensor, operand: Tensor, heads_per_split: int, **own: Any
) -> None:
    gpu, size = call.problem.gpu, out.shape[3]
    tiles, tma = config.saved_product_tiles(gpu, padded_width(size)), uses_tma(gpu, operand)
    keys, queries = (_BLOCK, tiles.block_k) if own["OWNS_KEYS"] else (tiles.block_k, _BLOCK)
    launch(
        saved_product,
        len(heads) // heads_per_split * summary_blocks(out.shape[2]) * ceil_div(size, tiles.block_n),
        call.device,
        out=strided(out),
        # What lies past the keys is not 0.
        saved=tile_source(saved[:, :, : call.arguments["k_len"]], keys, queries, tma),
        operand=tile_source(operand, tiles.block_k, tiles.block_n, tma),
        first_head=heads.start,
        heads_per_split=heads_per_split,
        l2_swizzle=call.l2_swizzle,
        SIZE=size,
        BLOCK_K=tiles.block_k,
        BLOCK_D=tiles.block_n,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **{name: call.arguments[name] for name in _WINDOW},
        **own,
        **pdl_options(gpu),
    )
