"""Writing new tokens to a cache, optionally with the norm and the rotation of their queries and keys."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.codec import store_rows
from opweld.custom_ops.attention.kv_cache.paging import load_bound, locate, pages_of
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float, load_tile, store_tile


@triton.jit(do_not_specialize=["length", "capacity", "page_count"])
def append_tokens(
    q_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    tables: tl.tuple,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    gain_offset: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    positions: tl.tuple,
    counts: tl.tuple,
    table: tl.tuple,
    length: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    KEY_KIND: tl.constexpr,
    VALUE_KIND: tl.constexpr,
    KEY_GROUPS: tl.constexpr,
    VALUE_GROUPS: tl.constexpr,
    PAGE: tl.constexpr,
    ROTATED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    TOKENS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes a tile of tokens of one head. Key heads come first, then value heads, then query heads."""
    gdc_wait_and_launch(USE_GDC)
    ROLES: tl.constexpr = 2 * KEY_HEADS + HEADS
    tiles, role = tl.cdiv(length, TOKENS), tl.program_id(0) % ROLES
    sequence, first = tl.program_id(0) // ROLES // tiles, tl.program_id(0) // ROLES % tiles * TOKENS
    tokens = first + tl.arange(0, TOKENS)[:, None]

    bounds = length, capacity, page_count
    # Each branch finds its own places. Given one set, Triton 3.6 can fail to compile two branches that store to it.
    if role < KEY_HEADS:
        pages, slots, written = _places(positions, counts, table, sequence, tokens, *bounds, PAGE, CONSECUTIVE)
        new_keys = _turned(
            k, sequence, role, tokens, length, tables, k_gain, eps, gain_offset,
            HEAD_SIZE, HEAD_SIZE_PADDED, ROTATED, TABLE_WIDTH, INTERLEAVED,
        )  # fmt: skip
        store_rows(keys, pages, role, slots, written, new_keys, HEAD_SIZE, KEY_KIND, KEY_GROUPS, True)
    elif role < 2 * KEY_HEADS:
        pages, slots, written = _places(positions, counts, table, sequence, tokens, *bounds, PAGE, CONSECUTIVE)
        head = role - KEY_HEADS
        new_values = load_tile(v, sequence, head, first, 0, length, VALUE_SIZE, TOKENS, VALUE_SIZE_PADDED)
        store_rows(values, pages, head, slots, written, new_values, VALUE_SIZE, VALUE_KIND, VALUE_GROUPS, False)
    elif q is not None:
        queries = _turned(
            q, sequence, role - 2 * KEY_HEADS, tokens, length, tables, q_gain, eps, gain_offset,
            HEAD_SIZE, HEAD_SIZE_PADDED, ROTATED, TABLE_WIDTH, INTERLEAVED,
        )  # fmt: skip
        store_tile(q_out, sequence, role - 2 * KEY_HEADS, first, length, HEAD_SIZE, queries)


@triton.jit
def _places(
    positions: tl.tuple,
    counts: tl.tuple,
    table: tl.tuple,
    sequence: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    PAGE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's page and slot, and whether it is written."""
    counted = tokens < load_bound(counts, sequence, length, length)
    places = tl.load(address_2d(positions, sequence, tokens), counted, -1).to(tl.int64)
    if CONSECUTIVE:
        places += tokens
    inside = counted & (places >= 0) & (places < capacity)
    pages = pages_of(table, sequence, places.to(tl.int32), inside, PAGE)
    slots, written = locate(pages, places.to(tl.int32), inside, page_count, PAGE)
    return pages, slots, written


@triton.jit
def _turned(
    x: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    tables: tl.tuple,
    gain: tl.tensor,
    eps: tl.tensor,
    gain_offset: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATED: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """A tile of one head after its norm and its rotation. Each channel reads its partner from memory, or rather L1."""
    channels = tl.arange(0, PADDED)[None, :]
    tile = tl.load(address_4d(x, sequence, head, tokens, channels), (tokens < length) & (channels < SIZE), 0.0)
    if tables is not None:
        if INTERLEAVED:
            leads, partners, pairs = channels % 2 == 0, channels ^ 1, channels // 2
        else:
            leads, partners, pairs = (
                channels < ROTATED // 2,
                (channels + ROTATED // 2) % ROTATED,
                channels % (ROTATED // 2),
            )
        turns = (tokens < length) & (channels < ROTATED)
        own, other = tile.to(tl.float32), load_float(address_4d(x, sequence, head, tokens, partners), turns)
        angles = channels if TABLE_WIDTH == ROTATED else pairs
        cos = load_float(address_3d(tables[0], sequence, tokens, angles), turns)
        sin = load_float(address_3d(tables[1], sequence, tokens, angles), turns)
        if gain is not None:
            inverse = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
            own *= inverse * (load_float(gain + channels, channels < SIZE) + gain_offset)
            other *= inverse * (load_float(gain + partners, channels < ROTATED) + gain_offset)
        tile = tl.where(turns, own * cos + tl.where(leads, -other, other) * sin, own).to(tile.dtype)
    return tile
