"""The loop in which a tile of queries meets a run of a cache's keys, in any format.

Its state is the online softmax's: `row_max` and `row_sum` as columns, and `acc` as a tuple of planes.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from opweld.custom_ops.attention.flash.scores import apply_softcap
from opweld.custom_ops.attention.kv_cache.codec import hadamard
from opweld.custom_ops.attention.kv_cache.paging import locate, pages_of
from opweld.custom_ops.attention.kv_cache.planes import (
    load_planes,
    load_row_scales,
    plane_count,
    split_planes,
    stays_raw,
)
from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.online_softmax import online_softmax
from opweld.custom_ops.common.tensor_cores import dot, score
from opweld.custom_ops.common.tiles import address_4d

# Raw FP8 codes are 2^120 times too small. The other operand of each product makes up for as much as it has room for.
_QUERY_GAIN, _SCORE_GAIN = tl.constexpr(2.0**56), tl.constexpr(2.0**64)
_WEIGHT_GAIN, _OUTPUT_GAIN = tl.constexpr(2.0**100), tl.constexpr(2.0**20)


@dataclass(frozen=True)
class CacheLayout:
    """All that is compiled into an attention kernel about its cache."""

    head_size: int
    value_size: int
    head_size_padded: int
    value_size_padded: int
    key_kind: str
    value_kind: str
    key_groups: int
    value_groups: int
    rotated: bool
    page_size: int | None
    """None where each sequence is one page."""
    aligned: bool
    """Whether rows of codes can be read as 16-bit words."""

    @property
    def width(self) -> int:
        return max(self.head_size_padded, self.value_size_padded)


@triton.jit
def planes_of_queries(queries: tl.tensor, CACHE: tl.constexpr) -> tl.tuple:
    """Rotated and split as the keys are."""
    KIND: tl.constexpr = CACHE.key_kind
    if CACHE.rotated:
        queries = hadamard(queries.to(tl.float32)).to(queries.dtype)
    if stays_raw(KIND, queries.dtype):
        queries = (queries.to(tl.float32) * _QUERY_GAIN).to(queries.dtype)
    return split_planes(queries, KIND)


@triton.jit
def empty_planes_state(BLOCK_M: tl.constexpr, CACHE: tl.constexpr) -> tl.tuple:
    PLANES: tl.constexpr = plane_count(CACHE.value_kind)
    row_max, row_sum = tl.full((BLOCK_M, 1), -INFINITY, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    return row_max, row_sum, (tl.zeros((BLOCK_M, CACHE.value_size_padded // PLANES), tl.float32),) * PLANES


@triton.jit
def attend_keys(
    state: tl.tuple,
    query_planes: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    seq: tl.tensor,
    kv_head: tl.tensor,
    num_pages: tl.tensor,
    run: tl.tuple,
    sight: tl.tuple,
    score_scale: tl.tensor,
    cap_scale: tl.tensor,
    CACHE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TO_BASE_2: tl.constexpr,
    PRECISION: tl.constexpr,
    q_rope: tl.tensor = None,
    rope_keys: tl.tuple = None,
    ROPE_SIZE: tl.constexpr = None,
    slope: tl.tensor = None,
    own_keys: tl.tensor = None,
    mask: tl.tuple = None,
    mask_rows: tl.tuple = None,
    FROM_ZERO: tl.constexpr = False,
) -> tl.tuple:
    """The state after the keys of a `run`: the first that is filled, the start of its first block, and its end.

    `sight` is the first and the last key that each row sees. `mask_rows` is the rows' heads and tokens, and the number
    of tokens. FROM_ZERO is for a run that a `while` loop has found: unless the loop over it counts from 0, Triton 3.9
    knows no alignment inside, and loads an element at a time.
    """
    row_max, row_sum, acc = state
    first_key, begin, end = run
    first_visible, last_visible = sight
    BLOCK_M: tl.constexpr = row_max.shape[0]
    DTYPE: tl.constexpr = query_planes[0].dtype
    PAGE_SIZE: tl.constexpr = CACHE.page_size
    KEY_KIND: tl.constexpr = CACHE.key_kind
    VALUE_KIND: tl.constexpr = CACHE.value_kind
    # The tensor cores give 16 x 8 results at a time, so eight rows go on the narrow side and the products are taken
    # transposed. Blocks are loaded as the product with the values takes them, or Triton would not pipeline that load.
    KEY_AXIS: tl.constexpr = 1 if BLOCK_M < 16 else 0
    RAW: tl.constexpr = stays_raw(KEY_KIND, DTYPE)
    next_pages = _block_pages(table, seq, begin, end, BLOCK_N, PAGE_SIZE, KEY_AXIS)
    if RAW:
        acc = acc[0] / _OUTPUT_GAIN, acc[1] / _OUTPUT_GAIN
        ahead = _place(next_pages, kv_head, begin, first_key, end, num_pages, BLOCK_N, PAGE_SIZE, KEY_AXIS)
        next_scales = load_row_scales(keys, ahead), load_row_scales(values, ahead)
    origin = begin if FROM_ZERO else 0
    for offset in range(begin - origin, end - origin, BLOCK_N):
        start_n = origin + offset
        # Each step looks up the next block's pages, which keeps the table's latency out of the way of the loads.
        pages, next_pages = next_pages, _block_pages(table, seq, start_n + BLOCK_N, end, BLOCK_N, PAGE_SIZE, KEY_AXIS)
        place = _place(pages, kv_head, start_n, first_key, end, num_pages, BLOCK_N, PAGE_SIZE, KEY_AXIS)
        if RAW:  # Triton pipelines no loads as narrow as the scales'.
            key_scales, value_scales = next_scales[0].to(tl.float32), next_scales[1].to(tl.float32)
            next_n = start_n + BLOCK_N
            ahead = _place(next_pages, kv_head, next_n, first_key, end, num_pages, BLOCK_N, PAGE_SIZE, KEY_AXIS)
            next_scales = load_row_scales(keys, ahead), load_row_scales(values, ahead)
            if KEY_AXIS == 0:
                key_scales, value_scales = key_scales.T, value_scales.T
        key_planes = load_planes(
            keys, place, DTYPE, CACHE.head_size, CACHE.head_size_padded, KEY_KIND, CACHE.key_groups, CACHE.aligned,
            WHOLE_SCALE=True,
        )  # fmt: skip
        qk = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for PLANE in tl.static_range(len(key_planes)):
            qk = _qk(query_planes[PLANE], key_planes[PLANE], qk, KEY_AXIS, PRECISION)
        if RAW:
            qk *= key_scales * _SCORE_GAIN
        if q_rope is not None:
            rope_planes = load_planes(rope_keys, place, DTYPE, ROPE_SIZE, q_rope.shape[1], "plain", 1, False)
            qk = _qk(q_rope, rope_planes[0], qk, KEY_AXIS, PRECISION)
        scores = apply_softcap(qk, cap_scale, DTYPE) * score_scale

        offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        visible = (offs_n >= first_visible) & (offs_n <= last_visible)
        if table is not None:
            visible &= place[4] if PAGE_SIZE % BLOCK_N == 0 or KEY_AXIS == 1 else place[4].T
        if slope is not None:
            scores -= slope * tl.abs(offs_n - own_keys)
        if mask is not None:
            heads, tokens, q_len = mask_rows
            inside = (tokens < q_len) & (offs_n < mask[5])
            entries = tl.load(address_4d(mask, seq, heads, tokens, offs_n), inside, 0)
            if entries.dtype.is_floating():
                scores += entries.to(tl.float32)
                visible &= entries != -INFINITY  # Adding it would not hide a NaN.
            else:
                visible &= entries != 0
        scores = tl.where(visible, scores, -INFINITY)

        p, alpha, row_max, row_sum = online_softmax(scores, None, row_max, row_sum, TO_BASE_2, KEEP_DIMS=True)
        planes = load_planes(
            values, place, DTYPE, CACHE.value_size, CACHE.value_size_padded, VALUE_KIND, CACHE.value_groups,
            CACHE.aligned,
        )  # fmt: skip
        if RAW:
            p *= value_scales * _WEIGHT_GAIN
        earlier, acc = acc, ()
        for PLANE in tl.static_range(len(planes)):
            acc += (_pv(p.to(DTYPE), planes[PLANE], earlier[PLANE] * alpha, KEY_AXIS, PRECISION),)
    if RAW:
        acc = acc[0] * _OUTPUT_GAIN, acc[1] * _OUTPUT_GAIN
    return row_max, row_sum, acc


@triton.jit
def _qk(
    queries: tl.tensor, plane: tl.tensor, acc: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return score(queries, plane, PRECISION, acc) if KEY_AXIS == 0 else dot(plane.T, queries.T, PRECISION, acc.T).T


@triton.jit
def _pv(p: tl.tensor, plane: tl.tensor, acc: tl.tensor, KEY_AXIS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    return dot(p, plane, PRECISION, acc) if KEY_AXIS == 0 else dot(plane, p.T, PRECISION, acc.T).T


@triton.jit
def _block_pages(
    table: tl.tuple,
    seq: tl.tensor,
    start_n: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """One page for the whole block where it cannot straddle two, and else one for each key."""
    positions = start_n
    if PAGE_SIZE is not None and PAGE_SIZE % BLOCK_N != 0:
        positions = start_n + tl.arange(0, BLOCK_N).expand_dims(1 - KEY_AXIS)
    return pages_of(table, seq, positions, positions < end, PAGE_SIZE)


@triton.jit
def _place(
    pages: tl.tensor,
    head: tl.tensor,
    start_n: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    num_pages: tl.tensor,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:
    """Where a block's keys are, which of them are filled, and which lie in the cache whether filled or not."""
    steps = tl.arange(0, BLOCK_N).expand_dims(1 - KEY_AXIS)
    offs_n = start_n + steps
    slots, filled = locate(pages, offs_n, (offs_n >= first_key) & (offs_n < end), num_pages, PAGE_SIZE)
    readable = filled
    if PAGE_SIZE is not None and PAGE_SIZE % BLOCK_N == 0:
        # Within one page a thread's addresses differ by constants, and one test keeps them all in bounds.
        slots = tl.cast(start_n % PAGE_SIZE, tl.int64) + steps
        readable = (pages >= 0) & (pages < num_pages)
    elif PAGE_SIZE is None:
        slots = tl.cast(start_n, tl.int64) + steps
    return pages, head, slots, filled, readable
