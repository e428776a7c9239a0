"""Packing in one launch: each program counts the tokens before its own, and so finds its rows without a sort.

A program counts within one tile of tokens. If there are several, a launch before it counts each tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.moe.dispatch import config
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty


@triton.jit
def _load_experts(
    ids: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """EXPERTS stands for an id that names none, and so falls in a group past the last."""
    loaded = tl.load(ids + tokens * TOP_K + choices, (tokens < num_tokens) & (choices < TOP_K), -1)
    unsigned = loaded.to(tl.uint64 if loaded.dtype == tl.int64 else tl.uint32, bitcast=True)
    return tl.minimum(unsigned, EXPERTS).to(tl.uint32)


@triton.jit
def _marks(
    ids: tl.tensor,
    tokens: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> tl.tensor:
    """[tokens, groups]: 1 where the token chose any expert of the group, else 0."""
    groups = tl.arange(0, PADDED_GROUPS)[None, :]
    # A bit for each group takes a fraction of the instructions of a comparison with each.
    marks = tl.zeros((tokens.shape[0], 1 if GROUPS < 32 else PADDED_GROUPS), tl.int32)
    for choice in tl.static_range(TOP_K):
        chosen = (_load_experts(ids, tokens, choice, num_tokens, EXPERTS, TOP_K) // (EXPERTS // GROUPS)).to(tl.int32)
        marks |= 1 << chosen if GROUPS < 32 else (chosen == groups).to(tl.int32)
    return tl.where(groups < GROUPS, marks >> groups & 1 if GROUPS < 32 else marks, 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _count_tiles(
    tile_counts: tl.tensor,
    ids: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    marks = _marks(ids, tokens, num_tokens, EXPERTS, GROUPS, TOP_K, PADDED_GROUPS)
    lines = tl.arange(0, PADDED_GROUPS).to(tl.int64) * tl.num_programs(0)
    tl.store(tile_counts + lines + tl.program_id(0), tl.sum(marks, 0))


@triton.jit
def _pad_routes(routes: tl.tensor, rows: tl.tensor, is_padding: tl.tensor, TOP_K: tl.constexpr) -> None:
    STEP: tl.constexpr = min(1024 // rows.shape[0], 32)
    for first in range(0, 2 * TOP_K + 1, STEP):
        fields = first + tl.arange(0, STEP)[None, :]
        pointers = routes + rows[:, None].to(tl.int64) * (2 * TOP_K + 1) + fields
        tl.store(pointers, tl.where(fields < TOP_K, 0.0, -1.0), is_padding[:, None] & (fields <= 2 * TOP_K))


@triton.jit(do_not_specialize=["num_tokens", "capacity"])
def _pack(
    rows: tl.tensor,
    routes: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    x: tl.tuple,
    weights: tl.tensor,
    ids: tl.tensor,
    running_counts: tl.tensor,
    num_tokens: tl.tensor,
    capacity: tl.tensor,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program copies BLOCK_N columns of one token. Its first also writes its routes and a share of the padding."""
    NUM_PID_N: tl.constexpr = max((N + BLOCK_N - 1) // BLOCK_N, 1)
    token, pid_n = tl.program_id(0) // NUM_PID_N, tl.program_id(0) % NUM_PID_N
    groups, choices = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_TOP_K)
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    is_pair = (token < num_tokens) & (choices < TOP_K)
    gdc_wait_and_launch(USE_GDC)
    # Asked for first, so that the counting hides its latency.
    values = tl.load(address_2d(x, token, offs_n), (token < num_tokens) & (offs_n < N))
    experts = _load_experts(ids, token, choices, num_tokens, EXPERTS, TOP_K)
    pair_weights = load_float(weights + token * TOP_K + choices, is_pair)

    tile = 0 if running_counts is None else token // BLOCK_M
    tokens = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    marks = _marks(ids, tokens, num_tokens, EXPERTS, GROUPS, TOP_K, PADDED_GROUPS)
    # One reduction gives two counts: of the whole tile in the low half, and of the earlier tokens in the high.
    both = tl.sum(marks * tl.where(tokens < token, 0x10001, 1), 0)
    earlier, totals = both >> 16, both & 0xFFFF
    if running_counts is not None:
        tiles = tl.cdiv(num_tokens, BLOCK_M)
        lines = running_counts + groups.to(tl.int64) * tiles
        earlier += tl.load(lines + tile - 1, (tile > 0) & (tile < tiles), 0)
        totals = tl.load(lines + tiles - 1)
    if capacity is None:
        places = tl.cumsum(totals, 0) - totals + earlier
        padding = groups * num_tokens + token
        is_padding = (padding >= tl.sum(totals)) & (groups < min(TOP_K, GROUPS)) & (token < num_tokens)
    else:
        places = tl.where(earlier < capacity, groups * capacity + earlier, -1)
        padding = groups * capacity + token
        is_padding = (token >= totals) & (groups < GROUPS) & (token < capacity)

    chosen = (experts // (EXPERTS // GROUPS)).to(tl.int32)
    own = tl.where(chosen < GROUPS, tl.gather(places, tl.minimum(chosen, GROUPS - 1), 0), -1)
    together = chosen[:, None] == chosen[None, :]
    is_first = tl.min(tl.where(together, choices[None, :], PADDED_TOP_K), 1) == choices
    own = tl.where(is_first, own, -2 - own)
    targets = own[:, None].to(tl.int64)
    tl.store(rows + targets * N + offs_n, values, (targets >= 0) & (offs_n < N))

    if pid_n == 0:
        tl.store(slots + token * TOP_K + choices, own, is_pair)
        fields, written = routes + targets * (2 * TOP_K + 1), (targets >= 0) & (choices[None, :] < TOP_K)
        local_ids = (experts % (EXPERTS // GROUPS)).to(tl.float32)
        tl.store(fields + choices[None, :], tl.where(together, pair_weights[None, :], 0.0), written)
        tl.store(fields + TOP_K + choices[None, :], tl.where(together, local_ids[None, :], -1.0), written)
        tl.store(fields + 2 * TOP_K, token.to(tl.float32), targets >= 0)
        _pad_routes(routes, padding, is_padding, TOP_K)
        tl.store(counts + groups, totals, (groups < GROUPS) & (token == 0))


@triton.jit(do_not_specialize=["num_pairs", "num_rows"])
def _unpack_weights(
    grad_weights: tl.tensor,
    grad_routes: tl.tuple,
    slots: tl.tensor,
    num_pairs: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(slots + pairs, pairs < num_pairs, -1)
    rows = tl.maximum(own, -2 - own)
    grads = load_float(address_2d(grad_routes, rows, pairs % TOP_K), (rows >= 0) & (rows < num_rows))
    tl.store(grad_weights + pairs, grads, pairs < num_pairs)


def moe_pack_backward(grad_weights: Tensor, grad_routes: Tensor, slots: Tensor, dtype: torch.dtype) -> None:
    launch(
        _unpack_weights,
        ceil_div(slots.numel(), config.UNPACK_BLOCK),
        slots.device,
        grad_weights=grad_weights,
        grad_routes=strided(grad_routes),
        slots=contiguous(slots),
        num_pairs=slots.numel(),
        num_rows=grad_routes.shape[0],
        TOP_K=slots.shape[1],
        BLOCK=config.UNPACK_BLOCK,
    )


def moe_pack(
    outputs: tuple[Tensor, Tensor, Tensor, Tensor],
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    groups: int,
    capacity: int | None,
    zero_padding: bool,
) -> None:
    rows, routes, slots, counts = outputs
    (tokens, width), top_k = x.shape, topk_ids.shape[1]
    tiles = config.pack_tiles(groups, width)
    routing = {
        "ids": contiguous(topk_ids),
        "num_tokens": tokens,
        "EXPERTS": num_experts,
        "GROUPS": groups,
        "TOP_K": top_k,
        "BLOCK_M": tiles.block_m,
        "PADDED_GROUPS": tiles.groups,
    }
    running_counts = None
    if tokens > tiles.block_m:
        tile_counts = empty(counts, (tiles.groups, ceil_div(tokens, tiles.block_m)))
        launch(_count_tiles, tile_counts.shape[1], x.device, tile_counts=tile_counts, **routing)
        running_counts = tile_counts.cumsum(1, dtype=torch.int32)
    if zero_padding:
        rows.zero_()
    launch(
        _pack,
        max(tokens, capacity or 1) * max(ceil_div(width, tiles.block_n), 1),
        x.device,
        rows=rows,
        routes=routes,
        slots=slots,
        counts=counts,
        x=strided(x),
        weights=contiguous(topk_weights),
        running_counts=running_counts,
        capacity=capacity,
        N=width,
        PADDED_TOP_K=power_of_two_above(top_k),
        BLOCK_N=tiles.block_n,
        num_warps=config.NUM_WARPS,
        **routing,
        **pdl_options(device_info(x.device)),
    )
