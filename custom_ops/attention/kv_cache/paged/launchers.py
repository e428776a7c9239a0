"""Launches of paged attention."""

import math
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.kv_cache.arguments import cache_arguments, window_size
from opweld.custom_ops.attention.kv_cache.config import Tiles
from opweld.custom_ops.attention.kv_cache.paged import config
from opweld.custom_ops.attention.kv_cache.paged.decode import paged_decode
from opweld.custom_ops.attention.kv_cache.paged.prefill import paged_prefill
from opweld.custom_ops.attention.kv_cache.paged.splits import RECORD_WORDS, combine_tokens
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


def paged_attention(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    format: str,
    scale: float | None,
    window_left: int,
    softcap: float,
    sinks: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    (tokens, heads, head_size), (_, kv_heads, page_size, _), sequences = q.shape, k_cache.shape, lengths.shape[0]
    gpu, cache = device_info(q.device), cache_arguments(k_cache, v_cache, k_scales, v_scales, format, is_paged=True)
    layout, quantized = cache["CACHE"], k_scales is not None
    scale = head_size**-0.5 if scale is None else scale

    def tiling_of(tiles: Tiles) -> config.Tiling:
        return config.Tiling(heads, kv_heads, page_size, tiles.block_m, tiles.block_n, config.sequences_at_once(tiles))

    def workers(tiles: Tiles, most_shares: int) -> int:
        """As many as are resident at once, unless the shapes show that there is not enough work."""
        return max(min(gpu.num_sms * tiles.programs_per_sm // tiling_of(tiles).num_groups, most_shares), 1)

    def options(tiles: Tiles) -> dict[str, Any]:
        return {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages, "maxnreg": tiles.maxnreg}

    decode_tiles = config.decode_tiles(gpu, q.dtype, heads // kv_heads, layout.width, k_cache.dtype)
    prefill_tiles = config.prefill_tiles(gpu, q.dtype, layout.width, quantized)
    decode, prefill, listed_keys = tiling_of(decode_tiles), tiling_of(prefill_tiles), pages.shape[0] * page_size
    # With no more tokens than sequences, hardly any sequence can be long.
    prefills = tokens > max(sequences, decode.tokens)
    most_tiles = tokens // prefill.tokens + min(sequences, tokens // (decode.tokens + 1))
    most_splits = most_tiles * listed_keys // (prefill.block_n * config.SMALLEST_PREFILL_SPLIT)
    decode_workers = workers(decode_tiles, max(sequences, ceil_div(listed_keys, decode.block_n)))
    prefill_workers = workers(prefill_tiles, most_splits) if prefills else 0

    decode_rows = 2 * decode_workers * decode.tokens
    partial_rows = (decode_rows + prefill_workers * prefill.tokens) * heads
    partials = empty(out, (partial_rows, out.shape[2]), torch.float32), empty(out, (2 * partial_rows,), torch.float32)
    records, sinks = empty(out, (decode_workers + prefill_workers, RECORD_WORDS.value), torch.int32), contiguous(sinks)
    shared = cache | {
        "results": (out, *partials),
        "records": records,
        "q": strided(q),
        "sinks": sinks,
        "cu_seqlens_q": contiguous(cu_seqlens_q),
        "lengths": contiguous(lengths),
        "pages": contiguous(pages),
        "page_offsets": contiguous(page_offsets),
        "num_seqs": sequences,
        "num_tokens": tokens,
        "num_listed": pages.shape[0],
        "window_left": window_size(window_left),
        "longest_decode": decode.tokens if prefills else tokens,
        "score_scale": (softcap or scale) * math.log2(math.e),
        "cap_scale": scale / softcap if softcap else None,
        "PRECISION": dot_precision(q.dtype),
        **pdl_options(gpu),
    }
    launch(
        paged_decode,
        decode_workers * decode.num_groups,
        q.device,
        num_workers=decode_workers,
        TILING=decode,
        **options(decode_tiles),
        **shared,
    )
    if prefills:
        # Masks are worth avoiding only in 16 bits. Without one the scale joins the exponential, and must be positive.
        unmasked = k_cache.element_size() == 2 and page_size % prefill.block_n == 0 and (softcap or scale) > 0
        tma = gpu.has_tma and layout.width <= 256 and tma_can_read(k_cache, v_cache)
        launch(
            paged_prefill,
            (prefill_workers + most_tiles) * prefill.num_groups,
            q.device,
            num_workers=prefill_workers,
            whole_keys=tile_source(k_cache, prefill.block_n, layout.head_size_padded, tma) if unmasked else None,
            whole_values=tile_source(v_cache, prefill.block_n, layout.value_size_padded, tma) if unmasked else None,
            first_record=decode_workers,
            first_partial=decode_rows,
            TILING=prefill,
            **options(prefill_tiles),
            **shared,
        )
    num_warps = config.combine_warps(sequences)
    launch(
        combine_tokens,
        len(records) * heads,
        q.device,
        out=out,
        partial_out=partials[0],
        partial_stats=partials[1],
        records=records,
        sinks=sinks,
        NUM_HEADS=heads,
        SIZE=layout.value_size,
        SIZE_PADDED=layout.value_size_padded,
        BLOCK_SPLITS=2048 * num_warps // layout.value_size_padded,
        num_warps=num_warps,
        **pdl_options(gpu),
    )
