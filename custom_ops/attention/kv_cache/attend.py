"""Attention over a cache, with the keys split among programs.

A tile's rows are the pairs of a token and a query head that share a key head, so a decode step reads each key once.
The host fixes the number of splits from the cache's capacity, and each program finds its share of the keys from the
lengths on the device: one CUDA graph serves every length, and keeps every split busy.

Scores are in natural units. A mask may hold its dtype's minimum, which would overflow in base 2.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.scores import apply_softcap
from opweld.custom_ops.attention.kv_cache.codec import hadamard
from opweld.custom_ops.attention.kv_cache.merge import normalize, shifted_exp
from opweld.custom_ops.attention.kv_cache.paging import load_bound, locate, pages_of
from opweld.custom_ops.attention.kv_cache.planes import join_planes, load_planes, plane_count, split_planes
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import dot
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float


@triton.jit(do_not_specialize=["q_len", "capacity", "page_count", "splits", "reach_back", "reach_ahead"])
def attend_to_split(
    out: tl.tuple,
    lse: tl.tensor,
    partial_sums: tl.tensor,
    partial_states: tl.tensor,
    q: tl.tuple,
    q_rope: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    rope_keys: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    starts: tl.tuple,
    q_lengths: tl.tuple,
    mask: tl.tuple,
    slopes: tl.tuple,
    sinks: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    splits: tl.tensor,
    reach_back: tl.tensor,
    reach_ahead: tl.tensor,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE_PADDED: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    KEY_KIND: tl.constexpr,
    VALUE_KIND: tl.constexpr,
    KEY_GROUPS: tl.constexpr,
    VALUE_GROUPS: tl.constexpr,
    PAGE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BOTTOM_RIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """With one split the result goes to `out` and `lse`, and otherwise to the partial tensors for `merge_splits`."""
    gdc_wait_and_launch(USE_GDC)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    # Tiles of rows that read the same keys run side by side, those with the most keys to read first.
    row_tiles = tl.cdiv(q_len * GROUP, ROWS)
    first_row, rest = (row_tiles - 1 - tl.program_id(0) % row_tiles) * ROWS, tl.program_id(0) // row_tiles
    key_head, split, sequence = rest % KEY_HEADS, rest // KEY_HEADS % splits, rest // KEY_HEADS // splits
    rows = first_row + tl.arange(0, ROWS)[:, None]
    tokens, heads = rows // GROUP, key_head * GROUP + rows % GROUP

    queries = _load_queries(q, sequence, heads, tokens, q_len, HEAD_SIZE, HEAD_SIZE_PADDED)
    if KEY_KIND != "plain":
        queries = hadamard(queries.to(tl.float32)).to(queries.dtype)
    query_planes = split_planes(queries, KEY_KIND)
    if q_rope is not None:
        rope_queries = _load_queries(q_rope, sequence, heads, tokens, q_len, ROPE_SIZE, PADDED_ROPE)
    if slopes is not None:
        slope = load_float(address_2d(slopes, sequence, heads), tokens < q_len)

    length, token_count = (
        load_bound(lengths, sequence, capacity, capacity),
        load_bound(q_lengths, sequence, q_len, q_len),
    )
    diagonal = length - token_count if BOTTOM_RIGHT else 0
    last_token = tl.minimum((first_row + ROWS - 1) // GROUP, token_count - 1)
    lowest = tl.maximum(load_bound(starts, sequence, 0, capacity), first_row // GROUP + diagonal - reach_back)
    begin, end = _share(lowest, tl.minimum(length, last_token + diagonal + reach_ahead + 1), split, splits, KEYS)
    own_keys = tokens + diagonal
    first_visible = tl.maximum(own_keys - reach_back, lowest)
    last_visible = tl.where(tokens < token_count, tl.minimum(own_keys + reach_ahead, end - 1), -1)

    top = tl.full((ROWS, 1), -INFINITY, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    PLANES: tl.constexpr = plane_count(VALUE_KIND)
    sums = (tl.zeros((ROWS, VALUE_SIZE_PADDED // PLANES), tl.float32),) * PLANES
    # The tensor cores give 16 x 8 results at a time, so eight rows go on the narrow side and the products are taken
    # transposed. Tiles are loaded as the product with the values takes them, or Triton would not pipeline that load.
    KEY_AXIS: tl.constexpr = 1 if ROWS < 16 else 0
    next_pages = _tile_pages(table, sequence, begin, end, KEYS, PAGE, KEY_AXIS)
    for start in range(begin, end, KEYS):
        # Each step looks up the next tile's pages, which keeps the table's latency out of the way of the loads.
        pages, next_pages = next_pages, _tile_pages(table, sequence, start + KEYS, end, KEYS, PAGE, KEY_AXIS)
        place = _place(pages, key_head, start, lowest, end, page_count, KEYS, PAGE, KEY_AXIS)
        key_planes = load_planes(
            keys, place, queries.dtype, HEAD_SIZE, HEAD_SIZE_PADDED, KEY_KIND, KEY_GROUPS, ALIGNED, WHOLE_SCALE=True
        )
        products = tl.zeros((ROWS, KEYS), tl.float32)
        for PLANE in tl.static_range(len(key_planes)):
            products = _score(query_planes[PLANE], key_planes[PLANE], products, KEY_AXIS, PRECISION)
        if q_rope is not None:
            rope_planes = load_planes(rope_keys, place, queries.dtype, ROPE_SIZE, PADDED_ROPE, "plain", 1, ALIGNED)
            products = _score(rope_queries, rope_planes[0], products, KEY_AXIS, PRECISION)
        scores = apply_softcap(products, cap_scale, queries.dtype) * score_scale

        columns = start + tl.arange(0, KEYS)[None, :]
        visible = (columns >= first_visible) & (columns <= last_visible)
        if table is not None:
            visible &= place[4] if PAGE % KEYS == 0 or KEY_AXIS == 1 else place[4].T
        if slopes is not None:
            scores -= slope * tl.abs(columns - own_keys)
        if mask is not None:
            inside = (tokens < q_len) & (columns < mask[5])
            entries = tl.load(address_4d(mask, sequence, heads, tokens, columns), inside, 0)
            if entries.dtype.is_floating():
                scores += entries.to(tl.float32)
                visible &= entries != -INFINITY  # Adding it would not hide a NaN.
            else:
                visible &= entries != 0
        scores = tl.where(visible, scores, -INFINITY)

        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, decay, top = shifted_exp(scores, new_top), shifted_exp(top, new_top), new_top
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        planes = load_planes(
            values, place, queries.dtype, VALUE_SIZE, VALUE_SIZE_PADDED, VALUE_KIND, VALUE_GROUPS, ALIGNED
        )
        earlier, sums = sums, ()
        for PLANE in tl.static_range(PLANES):
            sums += (_weigh(weights.to(queries.dtype), planes[PLANE], earlier[PLANE] * decay, KEY_AXIS, PRECISION),)

    weighted = join_planes(sums)
    channels = tl.arange(0, VALUE_SIZE_PADDED)[None, :]
    flat_rows, stored = (
        (sequence.to(tl.int64) * HEADS + heads) * q_len + tokens,
        (tokens < q_len) & (channels < VALUE_SIZE),
    )
    if partial_sums is None:
        factor, log_total = normalize(top, total, sinks, heads)
        tl.store(address_4d(out, sequence, heads, tokens, channels), weighted * factor, stored)
        tl.store(lse + flat_rows, log_total, tokens < q_len)
    else:
        tl.store(partial_sums + (flat_rows * splits + split) * VALUE_SIZE + channels, weighted, stored)
        tl.store(partial_states + 2 * flat_rows * splits + split, top, tokens < q_len)
        tl.store(partial_states + (2 * flat_rows + 1) * splits + split, total, tokens < q_len)


@triton.jit
def _score(
    queries: tl.tensor, plane: tl.tensor, addend: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if KEY_AXIS == 0:
        result = dot(queries, plane.T, PRECISION, addend)
    else:
        result = dot(plane.T, queries.T, PRECISION, addend.T).T
    return result


@triton.jit
def _weigh(
    weights: tl.tensor, plane: tl.tensor, addend: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return dot(weights, plane, PRECISION, addend) if KEY_AXIS == 0 else dot(plane, weights.T, PRECISION, addend.T).T


@triton.jit
def _load_queries(
    q: tl.tuple,
    sequence: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    q_len: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(address_4d(q, sequence, heads, tokens, channels), (tokens < q_len) & (channels < SIZE), 0.0)


@triton.jit
def _share(
    begin: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split's part of the keys from `begin` to `end`. It starts on a multiple of KEYS, and may be empty."""
    tiles_each = tl.cdiv(tl.maximum(tl.cdiv(end, KEYS) - begin // KEYS, 0), splits)
    first = (begin // KEYS + split * tiles_each) * KEYS
    return first, tl.minimum(first + tiles_each * KEYS, end)


@triton.jit
def _tile_pages(
    table: tl.tuple,
    sequence: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """One page for the whole tile where it cannot straddle two, and else one for each key."""
    positions = start
    if PAGE is not None and PAGE % KEYS != 0:
        positions = start + tl.arange(0, KEYS).expand_dims(1 - KEY_AXIS)
    return pages_of(table, sequence, positions, positions < end, PAGE)


@triton.jit
def _place(
    pages: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    lowest: tl.tensor,
    end: tl.tensor,
    page_count: tl.tensor,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:
    """Where a tile's keys are, which of them are filled, and which lie in the cache whether filled or not."""
    steps = tl.arange(0, KEYS).expand_dims(1 - KEY_AXIS)
    slots, filled = locate(pages, start + steps, (start + steps >= lowest) & (start + steps < end), page_count, PAGE)
    readable = filled
    if PAGE is not None and PAGE % KEYS == 0:
        # Within one page a thread's addresses differ by constants, and one test keeps them all in bounds.
        slots = tl.cast(start % PAGE, tl.int64) + steps
        readable = (pages >= 0) & (pages < page_count)
    elif PAGE is None:
        slots = tl.cast(start, tl.int64) + steps
    return pages, head, slots, filled, readable
