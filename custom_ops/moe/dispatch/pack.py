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
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """EXPERTS stands for an id that names none, and so falls in a group past the last."""
    loaded = tl.load(ids + tokens * TOP_K + choices, (tokens < token_count) & (choices < TOP_K), -1)
    unsigned = loaded.to(tl.uint64 if loaded.dtype == tl.int64 else tl.uint32, bitcast=True)
    return tl.minimum(unsigned, EXPERTS).to(tl.uint32)


@triton.jit
def _marks(
    ids: tl.tensor,
    tokens: tl.tensor,
    token_count: tl.tensor,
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
        chosen = (_load_experts(ids, tokens, choice, token_count, EXPERTS, TOP_K) // (EXPERTS // GROUPS)).to(tl.int32)
        marks |= 1 << chosen if GROUPS < 32 else (chosen == groups).to(tl.int32)
    return tl.where(groups < GROUPS, marks >> groups & 1 if GROUPS < 32 else marks, 0)


@triton.jit(do_not_specialize=["token_count"])
def _count_tiles(
    tile_counts: tl.tensor,
    ids: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    marks = _marks(ids, tokens, token_count, EXPERTS, GROUPS, TOP_K, PADDED_GROUPS)
    lines = tl.arange(0, PADDED_GROUPS).to(tl.int64) * tl.num_programs(0)
    tl.store(tile_counts + lines + tl.program_id(0), tl.sum(marks, 0))


@triton.jit
def _pad_routes(routes: tl.tensor, rows: tl.tensor, is_padding: tl.tensor, TOP_K: tl.constexpr) -> None:
    STEP: tl.constexpr = min(1024 // rows.shape[0], 32)
    for first in range(0, 2 * TOP_K + 1, STEP):
        fields = first + tl.arange(0, STEP)[None, :]
        pointers = routes + rows[:, None].to(tl.int64) * (2 * TOP_K + 1) + fields
        tl.store(pointers, tl.where(fields < TOP_K, 0.0, -1.0), is_padding[:, None] & (fields <= 2 * TOP_K))


@triton.jit(do_not_specialize=["token_count", "capacity"])
def _pack(
    rows: tl.tensor,
    routes: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    x: tl.tuple,
    weights: tl.tensor,
    ids: tl.tensor,
    running_counts: tl.tensor,
    token_count: tl.tensor,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program copies part of one token. That of the first part also writes its routes and a share of the padding."""
    PARTS: tl.constexpr = max((WIDTH + COLUMNS - 1) // COLUMNS, 1)
    token, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    groups, choices = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_K)
    columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_pair = (token < token_count) & (choices < TOP_K)
    gdc_wait_and_launch(USE_GDC)
    # Asked for first, so that the counting hides its latency.
    values = tl.load(address_2d(x, token, columns), (token < token_count) & (columns < WIDTH))
    experts = _load_experts(ids, token, choices, token_count, EXPERTS, TOP_K)
    pair_weights = load_float(weights + token * TOP_K + choices, is_pair)

    tile = 0 if running_counts is None else token // TOKENS
    tokens = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    marks = _marks(ids, tokens, token_count, EXPERTS, GROUPS, TOP_K, PADDED_GROUPS)
    # One reduction gives two counts: of the whole tile in the low half, and of the earlier tokens in the high.
    both = tl.sum(marks * tl.where(tokens < token, 0x10001, 1), 0)
    earlier, totals = both >> 16, both & 0xFFFF
    if running_counts is not None:
        tiles = tl.cdiv(token_count, TOKENS)
        lines = running_counts + groups.to(tl.int64) * tiles
        earlier += tl.load(lines + tile - 1, (tile > 0) & (tile < tiles), 0)
        totals = tl.load(lines + tiles - 1)
    if capacity is None:
        places = tl.cumsum(totals, 0) - totals + earlier
        padding = groups * token_count + token
        is_padding = (padding >= tl.sum(totals)) & (groups < min(TOP_K, GROUPS)) & (token < token_count)
    else:
        places = tl.where(earlier < capacity, groups * capacity + earlier, -1)
        padding = groups * capacity + token
        is_padding = (token >= totals) & (groups < GROUPS) & (token < capacity)

    chosen = (experts // (EXPERTS // GROUPS)).to(tl.int32)
    own = tl.where(chosen < GROUPS, tl.gather(places, tl.minimum(chosen, GROUPS - 1), 0), -1)
    together = chosen[:, None] == chosen[None, :]
    is_first = tl.min(tl.where(together, choices[None, :], PADDED_K), 1) == choices
    own = tl.where(is_first, own, -2 - own)
    targets = own[:, None].to(tl.int64)
    tl.store(rows + targets * WIDTH + columns, values, (targets >= 0) & (columns < WIDTH))

    if part == 0:
        tl.store(slots + token * TOP_K + choices, own, is_pair)
        fields, written = routes + targets * (2 * TOP_K + 1), (targets >= 0) & (choices[None, :] < TOP_K)
        local_ids = (experts % (EXPERTS // GROUPS)).to(tl.float32)
        tl.store(fields + choices[None, :], tl.where(together, pair_weights[None, :], 0.0), written)
        tl.store(fields + TOP_K + choices[None, :], tl.where(together, local_ids[None, :], -1.0), written)
        tl.store(fields + 2 * TOP_K, token.to(tl.float32), targets >= 0)
        _pad_routes(routes, padding, is_padding, TOP_K)
        tl.store(counts + groups, totals, (groups < GROUPS) & (token == 0))


@triton.jit(do_not_specialize=["pair_count", "row_count"])
def _unpack_weights(
    grad_weights: tl.tensor,
    grad_routes: tl.tuple,
    slots: tl.tensor,
    pair_count: tl.tensor,
    row_count: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    own = tl.load(slots + pairs, pairs < pair_count, -1)
    rows = tl.maximum(own, -2 - own)
    grads = load_float(address_2d(grad_routes, rows, pairs % TOP_K), (rows >= 0) & (rows < row_count))
    tl.store(grad_weights + pairs, grads, pairs < pair_count)


def moe_pack_backward(grad_weights: Tensor, grad_routes: Tensor, slots: Tensor, dtype: torch.dtype) -> None:
    launch(
        _unpack_weights,
        ceil_div(slots.numel(), config.UNPACKED_PAIRS),
        slots.device,
        grad_weights=grad_weights,
        grad_routes=strided(grad_routes),
        slots=contiguous(slots),
        pair_count=slots.numel(),
        row_count=grad_routes.shape[0],
        TOP_K=slots.shape[1],
        PAIRS=config.UNPACKED_PAIRS,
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
        "token_count": tokens,
        "EXPERTS": num_experts,
        "GROUPS": groups,
        "TOP_K": top_k,
        "TOKENS": tiles.tokens,
        "PADDED_GROUPS": tiles.groups,
    }
    running_counts = None
    if tokens > tiles.tokens:
        tile_counts = empty(counts, (tiles.groups, ceil_div(tokens, tiles.tokens)))
        launch(_count_tiles, tile_counts.shape[1], x.device, tile_counts=tile_counts, **routing)
        running_counts = tile_counts.cumsum(1, dtype=torch.int32)
    if zero_padding:
        rows.zero_()
    launch(
        _pack,
        max(tokens, capacity or 1) * max(ceil_div(width, tiles.columns), 1),
        x.device,
        rows=rows,
        routes=routes,
        slots=slots,
        counts=counts,
        x=strided(x),
        weights=contiguous(topk_weights),
        running_counts=running_counts,
        capacity=capacity,
        WIDTH=width,
        PADDED_K=power_of_two_above(top_k),
        COLUMNS=tiles.columns,
        num_warps=config.WARPS,
        **routing,
        **pdl_options(device_info(x.device)),
    )
