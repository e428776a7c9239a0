"""A stable counting sort of pairs by expert. Ids that name no expert sort after all that do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.fake_impls import experts as fake
from opweld.fake_impls.checks import empty

BLOCK = 128
# Every program reads every chunk's counts, so chunks grow rather than multiply past this.
MOST_CHUNKS = 128
# Up to here each program counts all the pairs for itself, which is quicker than a second launch.
MOST_PAIRS_IN_ONE_LAUNCH = 1024


@triton.jit
def _load_bins(ids: tl.tensor, pairs: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    loaded = tl.load(ids + pairs, pairs < end, EXPERTS)
    return tl.where((loaded >= 0) & (loaded < EXPERTS), loaded, EXPERTS).to(tl.int32)


@triton.jit
def _count(ids: tl.tensor, begin: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(begin, end, 512):
        pairs = first + tl.arange(0, 512)
        counts += tl.histogram(_load_bins(ids, pairs, end, EXPERTS), BINS, pairs < end)
    return counts


@triton.jit(do_not_specialize=["pair_count", "chunk"])
def _count_chunks(
    counts: tl.tensor,
    ids: tl.tensor,
    pair_count: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    begin = tl.program_id(0) * chunk
    chunk_counts = _count(ids, begin, tl.minimum(begin + chunk, pair_count), EXPERTS, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), chunk_counts)


@triton.jit(do_not_specialize=["pair_count", "chunk"])
def _place(
    dst_src: tl.tensor,
    src_dst: tl.tensor,
    sizes: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    pair_count: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin, bins, lanes = tl.program_id(0) * chunk, tl.arange(0, BINS), tl.arange(0, BLOCK)
    if counts is None:
        earlier = _count(ids, 0, begin, EXPERTS, BINS)
        totals = earlier + _count(ids, begin, pair_count, EXPERTS, BINS)
    else:
        earlier, totals = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
        for first_chunk in range(0, tl.num_programs(0), CHUNKS):
            chunks = first_chunk + tl.arange(0, CHUNKS)[:, None]
            tile = tl.load(counts + chunks * BINS + bins[None, :], chunks < tl.num_programs(0), 0)
            earlier += tl.sum(tl.where(chunks < tl.program_id(0), tile, 0), 0)
            totals += tl.sum(tile, 0)
    if tl.program_id(0) == 0:
        tl.store(sizes + bins, totals, bins < EXPERTS)

    next_rows = tl.cumsum(totals, 0) - totals + earlier
    end = tl.minimum(begin + chunk, pair_count)
    for first in range(begin, end, BLOCK):
        pairs = first + lanes
        own = _load_bins(ids, pairs, end, EXPERTS)
        same_before = (own[:, None] == own[None, :]) & (lanes[None, :] < lanes[:, None])
        rows = tl.gather(next_rows, own, 0) + tl.sum(same_before.to(tl.int32), 1)
        tl.store(src_dst + pairs, rows, pairs < end)
        tl.store(dst_src + rows, pairs, pairs < end)
        next_rows += tl.histogram(own, BINS)


def moe_sort(outputs: tuple[Tensor, Tensor, Tensor], topk_ids: Tensor, num_experts: int) -> None:
    dst_src, src_dst, sizes = outputs
    pair_count, bins = topk_ids.numel(), power_of_two_above(num_experts + 1, least=32)
    chunk = BLOCK * max(ceil_div(pair_count, BLOCK * MOST_CHUNKS), 1)
    chunks = max(ceil_div(pair_count, chunk), 1)
    shared = {
        "ids": topk_ids.contiguous(),
        "pair_count": pair_count,
        "chunk": chunk,
        "EXPERTS": num_experts,
        "BINS": bins,
    }
    counts = None
    if pair_count > MOST_PAIRS_IN_ONE_LAUNCH:
        counts = empty(sizes, (chunks, bins), torch.int32)
        launch(_count_chunks, chunks, sizes.device, counts=counts, **shared)
    launch(
        _place,
        chunks,
        sizes.device,
        dst_src=dst_src,
        src_dst=src_dst,
        sizes=sizes,
        counts=counts,
        CHUNKS=max(8192 // bins, 1),
        BLOCK=BLOCK,
        **shared,
    )


def sort_pairs(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The pair at each sorted row, and each expert's count."""
    outputs = fake.moe_sort(topk_ids, num_experts)
    moe_sort(outputs, topk_ids, num_experts)
    return outputs[0], outputs[2]


@triton.jit(do_not_specialize=["pair_count"])
def _copy_rows(
    out: tl.tensor,
    x: tl.tuple,
    dst_src: tl.tensor,
    pair_count: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = tl.load(dst_src + rows, rows < pair_count, 0) // TOP_K
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < pair_count) & (columns < WIDTH)
        tl.store(out + rows * WIDTH + columns, tl.load(address_2d(x, tokens, columns), inside), inside)


def sort_rows(out: Tensor, x: Tensor, dst_src: Tensor, top_k: int) -> Tensor:
    """Fills `out` with the row of each sorted pair's token, and returns it."""
    (pairs, width), rows = out.shape, 4
    launch(
        _copy_rows,
        ceil_div(pairs, rows),
        x.device,
        out=out,
        x=strided(x),
        dst_src=dst_src,
        pair_count=pairs,
        TOP_K=top_k,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=min(power_of_two_above(width), 1024),
    )
    return out
