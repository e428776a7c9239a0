"""Launches of the lightning indexer and its quantiser."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opweld.custom_ops.attention.indexer import config
from opweld.custom_ops.attention.indexer.quantize import quantize
from opweld.custom_ops.attention.indexer.scores import score
from opweld.custom_ops.attention.indexer.selection import select
from opweld.custom_ops.attention.sparse.plan import make_plan
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty
from opweld.fake_impls.indexer import CAUSAL
from opweld.fake_impls.paging import MOST_POSITIONS, capacity_of


def lightning_indexer(out: Tensor, query: Tensor, key: Tensor, weights: Tensor, *layout: Any) -> None:
    quant_lightning_indexer(out, query, key, weights, None, None, *layout)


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
    count: int,
    mode: int,
    ratio: int,
    counts: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    gpu, total, (q_len, heads, size) = device_info(out.device), out.numel() // count, query.shape[-3:]
    sequences = (key if table is None else table).shape[0]
    capacity = capacity_of(key, table) if key.shape[0] else 0
    tiles = config.score_tiles(gpu, query.dtype, heads, size, total // sequences)
    # Where every query keeps all that it sees, there is nothing to score.
    key_tiles = ceil_div(capacity, tiles.keys) if capacity > count else 0
    row_length = max(key_tiles, 1) * tiles.keys
    chunk = min(config.chunk_of(row_length, tiles), total)
    planned = config.planned_slots(gpu, total) if plan is not None and tiles.queries == 1 and chunk == total else 0
    candidates = empty(out, (chunk, row_length))
    common = {
        "scores": strided(empty(out, (chunk, row_length), torch.float32)),
        "query_lengths": contiguous(query_lengths),
        "key_lengths": contiguous(key_lengths),
        "counts": contiguous(counts),
        "sequences": sequences,
        "q_len": q_len,
        "capacity": capacity,
        "whole": min(capacity * ratio, MOST_POSITIONS),
        "ratio": ratio,
        "count": count,
        "PACKED": query.dim() == 3,
        "CAUSAL": mode == CAUSAL,
    }
    scoring = {
        "query": strided(_addressable(query), 4),
        "key": strided(_addressable(key)),
        "weights": strided(weights, 3),
        "query_scales": strided(query_scales, 3),
        "key_scales": strided(key_scales),
        "table": strided(table),
        "plan": contiguous(plan) if planned else None,
        "head_count": heads,
        "page_count": key.shape[0],
        "PAGE": None if table is None else key.shape[1],
        "SIZE": size,
        "EMULATED": config.is_emulated(gpu, query.dtype),
        "PRECISION": dot_precision(query.dtype),
        "QUERIES": tiles.queries,
        "HEADS": tiles.heads,
        "CHANNELS": tiles.channels,
        "KEYS": tiles.keys,
        "STAGES": tiles.stages,
        "num_warps": tiles.warps,
    }
    block, lanes, warps = config.select_tiles(gpu, chunk, capacity, count)
    selecting = {"out": out, "candidates": strided(candidates), "BLOCK": block, "LANES": lanes, "num_warps": warps}
    for first_token in range(0, total, chunk):
        tokens = min(chunk, total - first_token)
        groups = ceil_div(tokens, tiles.queries)
        programs = planned or groups * config.parts_of(gpu, groups, key_tiles, tiles)
        common |= {"first_token": first_token, "tokens": tokens}
        for first_head in range(0, heads if key_tiles else 0, tiles.heads):
            launch(score, programs, out.device, first_head=first_head, ADDS=first_head > 0, **common, **scoring)
        launch(select, tokens, out.device, **common, **selecting)


def quant_lightning_indexer_metadata(
    plan: Tensor, key_lengths: Tensor, tokens: int, query_totals: Tensor | None, ratio: int
) -> None:
    bounds = None if query_totals is None else pad(query_totals, (1, 0))
    slots = config.planned_slots(device_info(plan.device), tokens)
    make_plan(plan, key_lengths, bounds, tokens, slots, config.work_of(ratio))


def indexer_quantize(outputs: tuple[Tensor, Tensor], x: Tensor, dtype: torch.dtype, rotate: bool) -> None:
    codes, scales = outputs
    indexer_compress_epilog(None, x, codes.reshape(-1, 1, 1, x.shape[-1]), scales.reshape(-1, 1, 1), None, rotate)


def indexer_compress_epilog(
    _: None, x: Tensor, codes: Tensor, scales: Tensor, slots: Tensor | None, rotate: bool
) -> None:
    if codes.numel() == 0:
        return
    size = x.shape[-1]
    row_count, channels = x.numel() // size, power_of_two_above(size)
    rows, (smallest, largest) = config.QUANTIZED_ELEMENTS // channels, config.SCALE_RANGES[scales.dtype]
    launch(
        quantize,
        ceil_div(row_count, rows),
        x.device,
        codes=strided(_addressable(codes)),
        scales=strided(scales),
        x=strided_rows(x, size),
        slots=contiguous(slots),
        row_count=row_count,
        page_count=codes.shape[0],
        page_size=codes.shape[1],
        LARGEST_CODE=config.largest_code(codes.dtype),
        SMALLEST_SCALE=smallest,
        LARGEST_SCALE=largest,
        ROTATE=rotate,
        SIZE=size,
        ROWS=rows,
        CHANNELS=channels,
    )


def _addressable(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if config.is_emulated(device_info(codes.device), codes.dtype) else codes
