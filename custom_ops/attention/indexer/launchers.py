"""Launches of the lightning indexer and its quantiser."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opweld.custom_ops.attention.indexer import config
from opweld.custom_ops.attention.indexer.quantize import quantize
from opweld.custom_ops.attention.indexer.scores import indexer_scores
from opweld.custom_ops.attention.indexer.selection import select_top_k
from opweld.custom_ops.attention.sparse.plan import make_plan
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty
from opweld.fake_impls.indexer import CAUSAL, UNMASKED
from opweld.fake_impls.paging import MAX_POSITIONS, capacity_of


def lightning_indexer(out: Tensor, query: Tensor, key: Tensor, weights: Tensor, *layout: Any) -> None:
    quant_lightning_indexer(out, query, key, weights, None, None, *layout)


def indexer_topk(
    outputs: tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    top_k: int,
    starts: Tensor | None,
    ends: Tensor | None,
    mask: Tensor | None,
) -> None:
    best, out = outputs
    layout = (None, None, None, None, top_k, UNMASKED, 1, ends)
    quant_lightning_indexer(out, query, key[:, :, None], weights, None, None, *layout, best, starts, mask)


def quant_lightning_indexer(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_scales: Tensor | None,
    key_scales: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    table: Tensor | None,
    plan: Tensor | None,
    top_k: int,
    mode: int,
    ratio: int,
    counts: Tensor | None,
    best: Tensor | None = None,
    starts: Tensor | None = None,
    mask: Tensor | None = None,
) -> None:
    """The last three are those of `indexer_topk`, and `best` takes its scores."""
    if out.numel() == 0:
        return
    gpu, total, (q_len, heads, size) = device_info(out.device), out.numel() // top_k, query.shape[-3:]
    num_seqs = (key if table is None else table).shape[0]
    capacity = capacity_of(key, table) if key.shape[0] else 0
    tiles = config.score_tiles(gpu, query.dtype, heads, size, total // num_seqs)
    # Where every query keeps all that it sees, there is nothing to score.
    num_n_blocks = ceil_div(capacity, tiles.block_n) if capacity > top_k or best is not None else 0
    row_length = max(num_n_blocks, 1) * tiles.block_n
    chunk = min(config.chunk_of(row_length, tiles), total)
    planned = config.planned_items(gpu, total) if plan is not None and tiles.block_q == 1 and chunk == total else 0
    candidates = empty(out, (chunk, row_length))
    common = {
        "scores": strided(empty(out, (chunk, row_length), torch.float32)),
        "query_lengths": contiguous(query_lengths),
        "key_lengths": contiguous(key_lengths),
        "counts": contiguous(counts),
        "starts": contiguous(starts),
        "num_seqs": num_seqs,
        "q_len": q_len,
        "capacity": capacity,
        "default_length": min(capacity * ratio, MAX_POSITIONS),
        "ratio": ratio,
        "top_k": top_k,
        "VARLEN": query.dim() == 3,
        "CAUSAL": mode == CAUSAL,
    }
    scoring = {
        "query": strided(_addressable(query), 4),
        "key": strided(_addressable(key)),
        "weights": strided(weights, 3),
        "query_scales": strided(query_scales, 3),
        "key_scales": strided(key_scales),
        "table": strided(table),
        "mask": strided(mask),
        "plan": contiguous(plan) if planned else None,
        "num_heads": heads,
        "num_pages": key.shape[0],
        "PAGE_SIZE": None if table is None else key.shape[1],
        "SIZE": size,
        "AS_TOPK": best is not None,
        "EMULATED": config.is_emulated(gpu, query.dtype),
        "PRECISION": dot_precision(query.dtype),
        "BLOCK_Q": tiles.block_q,
        "BLOCK_H": tiles.block_h,
        "BLOCK_D": tiles.block_d,
        "BLOCK_N": tiles.block_n,
        "STAGES": tiles.num_stages,
        "num_warps": tiles.num_warps,
    }
    block_n, lanes, warps = config.select_tiles(gpu, chunk, capacity, top_k)
    selecting = {"out": out, "candidates": strided(candidates), "BLOCK_N": block_n, "LANES": lanes, "num_warps": warps}
    for first_token in range(0, total, chunk):
        num_tokens = min(chunk, total - first_token)
        num_q_blocks = ceil_div(num_tokens, tiles.block_q)
        programs = planned or num_q_blocks * config.num_splits_for(gpu, num_q_blocks, num_n_blocks, tiles)
        common |= {"first_token": first_token, "num_tokens": num_tokens}
        for first_head in range(0, heads if num_n_blocks else 0, tiles.block_h):
            scoring |= {"first_head": first_head, "ACCUMULATE": first_head > 0}
            launch(indexer_scores, programs, out.device, **common, **scoring)
        launch(select_top_k, num_tokens, out.device, best=best, **common, **selecting)


def quant_lightning_indexer_metadata(
    plan: Tensor, key_lengths: Tensor, num_tokens: int, query_totals: Tensor | None, ratio: int
) -> None:
    bounds = None if query_totals is None else pad(query_totals, (1, 0))
    num_items = config.planned_items(device_info(plan.device), num_tokens)
    make_plan(plan, key_lengths, bounds, num_tokens, num_items, config.work_of(ratio))


def indexer_quantize(outputs: tuple[Tensor, Tensor], x: Tensor, dtype: torch.dtype, rotate: bool) -> None:
    codes, scales = outputs
    indexer_compress_epilog(None, x, codes.reshape(-1, 1, 1, x.shape[-1]), scales.reshape(-1, 1, 1), None, rotate)


def indexer_compress_epilog(
    _: None, x: Tensor, codes: Tensor, scales: Tensor, slots: Tensor | None, rotate: bool
) -> None:
    if codes.numel() == 0:
        return
    size = x.shape[-1]
    num_rows, block_d = x.numel() // size, power_of_two_above(size)
    block_m, (smallest, largest) = config.QUANTIZED_ELEMENTS // block_d, config.SCALE_RANGES[scales.dtype]
    launch(
        quantize,
        ceil_div(num_rows, block_m),
        x.device,
        codes=strided(_addressable(codes)),
        scales=strided(scales),
        x=strided_rows(x, size),
        slots=contiguous(slots),
        num_rows=num_rows,
        num_pages=codes.shape[0],
        page_size=codes.shape[1],
        LARGEST_CODE=config.largest_code(codes.dtype),
        SMALLEST_SCALE=smallest,
        LARGEST_SCALE=largest,
        ROTATE=rotate,
        SIZE=size,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
    )


def _addressable(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if config.is_emulated(device_info(codes.device), codes.dtype) else codes
