"""A stable counting sort of pairs by expert. Ids that name no expert sort after all that do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.fake_impls.checks import empty

BLOCK = 128
# Every program reads every chunk's counts, so chunks grow rather than multiply past this.
MAX_CHUNKS = 128
# Up to here each program counts all the pairs for itself, which is quicker than a second launch.
MAX_PAIRS_IN_ONE_LAUNCH = 1024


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


@triton.jit(do_not_specialize=["num_pairs", "chunk"])
def _count_chunks(
    counts: tl.tensor,
    ids: tl.tensor,
    num_pairs: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    begin = tl.program_id(0) * chunk
    chunk_counts = _count(ids, begin, tl.minimum(begin + chunk, num_pairs), EXPERTS, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), chunk_counts)


@triton.jit(do_not_specialize=["num_pairs", "chunk"])
def _place(
    sorted_token_ids: tl.tensor,
    src_dst: tl.tensor,
    sizes: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    num_pairs: tl.tensor,
    chunk: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    begin, bins, lanes = tl.program_id(0) * chunk, tl.arange(0, BINS), tl.arange(0, BLOCK)
    if counts is None:
        earlier = _count(ids, 0, begin, EXPERTS, BINS)
        totals = earlier + _count(ids, begin, num_pairs, EXPERTS, BINS)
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
    end = tl.minimum(begin + chunk, num_pairs)
    for first in range(begin, end, BLOCK):
        pairs = first + lanes
        own = _load_bins(ids, pairs, end, EXPERTS)
        same_before = (own[:, None] == own[None, :]) & (lanes[None, :] < lanes[:, None])
        rows = tl.gather(next_rows, own, 0) + tl.sum(same_before.to(tl.int32), 1)
        tl.store(src_dst + pairs, rows, pairs < end)
        tl.store(sorted_token_ids + rows, pairs, pairs < end)
        next_rows += tl.histogram(own, BINS)


def moe_sort(outputs: tuple[Tensor, Tensor, Tensor], topk_ids: Tensor, num_experts: int) -> None:
    sorted_token_ids, src_dst, sizes = outputs
    num_pairs, bins = topk_ids.numel(), power_of_two_above(num_experts + 1, least=32)
    chunk = BLOCK * max(ceil_div(num_pairs, BLOCK * MAX_CHUNKS), 1)
    chunks = max(ceil_div(num_pairs, chunk), 1)
    shared = {
        "ids": topk_ids.contiguous(),
        "num_pairs": num_pairs,
        "chunk": chunk,
        "EXPERTS": num_experts,
        "BINS": bins,
    }
    counts = None
    if num_pairs > MAX_PAIRS_IN_ONE_LAUNCH:
        counts = empty(sizes, (chunks, bins), torch.int32)
        launch(_count_chunks, chunks, sizes.device, counts=counts, **shared)
    launch(
        _place,
        chunks,
        sizes.device,
        sorted_token_ids=sorted_token_ids,
        src_dst=src_dst,
        sizes=sizes,
        counts=counts,
        CHUNKS=max(8192 // bins, 1),
        BLOCK=BLOCK,
        **shared,
    )


@triton.jit(do_not_specialize=["num_pairs"])
def _copy_rows(
    out: tl.tensor,
    x: tl.tuple,
    sorted_token_ids: tl.tensor,
    num_pairs: tl.tensor,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens = tl.load(sorted_token_ids + offs_m, offs_m < num_pairs, 0) // TOP_K
    for start_n in range(0, N, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        mask = (offs_m < num_pairs) & (offs_n < N)
        tl.store(out + offs_m * N + offs_n, tl.load(address_2d(x, tokens, offs_n), mask), mask)


def sort_rows(out: Tensor, x: Tensor, sorted_token_ids: Tensor, top_k: int) -> Tensor:
    """Fills `out` with the row of each sorted pair's token, and returns it."""
    (pairs, width), block_m = out.shape, 4
    launch(
        _copy_rows,
        ceil_div(pairs, block_m),
        x.device,
        out=out,
        x=strided(x),
        sorted_token_ids=sorted_token_ids,
        num_pairs=pairs,
        TOP_K=top_k,
        N=width,
        BLOCK_M=block_m,
        BLOCK_N=min(power_of_two_above(width), 1024),
    )
    return out
