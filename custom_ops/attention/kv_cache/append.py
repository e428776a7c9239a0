"""Writing new tokens to a cache, optionally with the RMS norm and RoPE of their queries and keys."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.codec import store_rows
from opweld.custom_ops.attention.kv_cache.paging import load_bound, locate, pages_of
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, launch_next
from opweld.custom_ops.common.tiles import address_2d, address_3d, address_4d, load_float, load_tile, store_tile


@triton.jit(do_not_specialize=["length", "capacity", "num_pages"])
def append_tokens(
    q_out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    tables: tl.tuple,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    positions: tl.tuple,
    counts: tl.tuple,
    static_scales: tl.tensor,
    table: tl.tuple,
    length: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    CACHE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A program takes a tile of tokens of one head. Key heads come first, then value heads, then query heads."""
    launch_next(USE_GDC)
    gdc_wait_and_launch(USE_GDC)
    KEY_KIND: tl.constexpr = CACHE.key_kind
    VALUE_KIND: tl.constexpr = CACHE.value_kind
    ROLES: tl.constexpr = 2 * NUM_KV_HEADS + NUM_HEADS
    num_m_blocks, role = tl.cdiv(length, BLOCK_M), tl.program_id(0) % ROLES
    seq, start_m = tl.program_id(0) // ROLES // num_m_blocks, tl.program_id(0) // ROLES % num_m_blocks * BLOCK_M
    tokens = start_m + tl.arange(0, BLOCK_M)[:, None]

    given = None if static_scales is None else load_float(static_scales + role, role < 2 * NUM_KV_HEADS)
    bounds = length, capacity, num_pages
    # Each branch finds its own places. Given one set, Triton 3.6 can fail to compile two branches that store to it.
    if role < NUM_KV_HEADS:
        pages, slots, written = _places(positions, counts, table, seq, tokens, *bounds, CACHE.page_size, CONSECUTIVE)
        new_keys = norm_and_rope(
            k, seq, role, tokens, length, tables, k_weight, eps, weight_offset,
            CACHE.head_size, CACHE.head_size_padded, ROTARY_DIM, TABLE_WIDTH, INTERLEAVED,
        )  # fmt: skip
        store_rows(
            keys, pages, role, slots, written, new_keys, given, CACHE.head_size, KEY_KIND, CACHE.key_groups,
            CACHE.rotated,
        )  # fmt: skip
    elif role < 2 * NUM_KV_HEADS:
        pages, slots, written = _places(positions, counts, table, seq, tokens, *bounds, CACHE.page_size, CONSECUTIVE)
        head = role - NUM_KV_HEADS
        new_values = load_tile(v, seq, head, start_m, 0, length, CACHE.value_size, BLOCK_M, CACHE.value_size_padded)
        store_rows(
            values, pages, head, slots, written, new_values, given, CACHE.value_size, VALUE_KIND, CACHE.value_groups,
            False,
        )  # fmt: skip
    elif q is not None:
        queries = norm_and_rope(
            q, seq, role - 2 * NUM_KV_HEADS, tokens, length, tables, q_weight, eps, weight_offset,
            CACHE.head_size, CACHE.head_size_padded, ROTARY_DIM, TABLE_WIDTH, INTERLEAVED,
        )  # fmt: skip
        store_tile(q_out, seq, role - 2 * NUM_KV_HEADS, start_m, length, CACHE.head_size, queries)


@triton.jit
def _places(
    positions: tl.tuple,
    counts: tl.tuple,
    table: tl.tuple,
    seq: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    num_pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's page and slot, and whether it is written."""
    counted = tokens < load_bound(counts, seq, length, length)
    places = tl.load(address_2d(positions, seq, tokens), counted, -1).to(tl.int64)
    if CONSECUTIVE:
        places += tokens
    inside = counted & (places >= 0) & (places < capacity)
    pages = pages_of(table, seq, places.to(tl.int32), inside, PAGE_SIZE)
    slots, written = locate(pages, places.to(tl.int32), inside, num_pages, PAGE_SIZE)
    return pages, slots, written


@triton.jit
def norm_and_rope(
    x: tl.tuple,
    seq: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    tables: tl.tuple,
    weight: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """A tile of one head after its RMS norm and RoPE. Each channel reads its partner from memory, or rather L1."""
    offs_d = tl.arange(0, SIZE_PADDED)[None, :]
    tile = tl.load(address_4d(x, seq, head, tokens, offs_d), (tokens < length) & (offs_d < SIZE), 0.0)
    if tables is not None:
        if INTERLEAVED:
            leads, partners, pairs = offs_d % 2 == 0, offs_d ^ 1, offs_d // 2
        else:
            HALF: tl.constexpr = ROTARY_DIM // 2
            leads, partners, pairs = offs_d < HALF, (offs_d + HALF) % ROTARY_DIM, offs_d % HALF
        is_rotary = (tokens < length) & (offs_d < ROTARY_DIM)
        own, other = tile.to(tl.float32), load_float(address_4d(x, seq, head, tokens, partners), is_rotary)
        angles = offs_d if TABLE_WIDTH == ROTARY_DIM else pairs
        cos = load_float(address_3d(tables[0], seq, tokens, angles), is_rotary)
        sin = load_float(address_3d(tables[1], seq, tokens, angles), is_rotary)
        if weight is not None:
            # Loaded for each row, the gains have the tile's layout, and no barrier holds later loads up.
            gains = load_float(weight + offs_d, (tokens < length) & (offs_d < SIZE)) + weight_offset
            other *= load_float(weight + partners, is_rotary) + weight_offset
            rstd = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
            own, other = own * gains * rstd, other * rstd
        tile = tl.where(is_rotary, own * cos + tl.where(leads, -other, other) * sin, own).to(tile.dtype)
    return tile
