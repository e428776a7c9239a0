"""Launches of attention over shared keys and values, of its plans, and of the FP8 cache's writer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.sparse import attend, config, fp8, splits
from opweld.custom_ops.attention.sparse.plan import make_plan
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty
from opweld.fake_impls.paging import MAX_POSITIONS, capacity_of

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.attention.sparse.attend_hopper import sparse_attention_hopper

_BLOCK_SPLITS = 16


def sparse_attn_sharedkv(
    out: Tensor,
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    indices: Tensor | None,
    ori_table: Tensor | None,
    cmp_table: Tensor | None,
    cu_seqlens: Tensor | None,
    lengths: Tensor | None,
    sinks: Tensor | None,
    plan: Tensor | None,
    scale: float | None,
    ratio: int,
    window_left: int,
    mask: Tensor | None,
    counts: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    window = _Cache(_readable(ori_kv), ori_table)
    entries = None if cmp_kv is None else _Cache(_readable(cmp_kv), cmp_table)
    max_keys = min(window_left + 1, window.capacity)
    if entries:
        max_keys += entries.capacity if indices is None else indices.shape[-1]
    selection = {
        "indices": None if indices is None else (*(strided(indices.flatten(0, -2)) or ()), indices.shape[-1]),
        "mask": strided_rows(mask, window_left + 1),
        "counts": contiguous(counts),
        "cu_seqlens": contiguous(cu_seqlens),
        "lengths": contiguous(lengths),
        "window_left": window_left,
        "ratio": ratio,
        "scale": q.shape[-1] ** -0.5 if scale is None else scale,
    }
    _attend(out, None, q.flatten(0, -3), window, entries, None, sinks, plan, max_keys, selection)


def mla_decode(
    outputs: tuple[Tensor, Tensor],
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    scale: float,
    lengths: Tensor | None,
    table: Tensor | None,
    plan: Tensor | None,
    starts: Tensor | None,
    mask: Tensor | None,
    batch_idx: Tensor | None,
) -> None:
    """Other launchers may give one list of pages as the `table`, and offsets into it as `batch_idx`.

    Their `lengths` must then end within the list.
    """
    if q_nope.numel() == 0:
        return
    window = _Cache(_readable(kv_cache), table, contiguous(starts), contiguous(batch_idx))
    selection: dict[str, Any] = dict.fromkeys(("indices", "counts", "cu_seqlens", "window_left"))
    selection |= {"lengths": contiguous(lengths), "mask": strided(mask), "ratio": 1, "scale": scale}
    _attend(*outputs, q_nope, window, None, (q_rope, _readable(pe_cache)), None, plan, window.capacity, selection)


def sparse_mla(
    out: Tensor,
    q_nope: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    indices: Tensor,
    scale: float,
    table: Tensor | None,
) -> None:
    """The listed rows are the kernels' entries, beside a window that holds nothing."""
    if out.numel() == 0 or indices.numel() == 0:
        out.zero_()
        return
    cache, lists, (batch, q_len) = _Cache(_readable(kv_cache), table), indices.flatten(0, 2), q_nope.shape[:2]
    selection: dict[str, Any] = {"mask": None, "cu_seqlens": None, "window_left": -1, "ratio": 1, "scale": scale}
    selection |= {
        "indices": (*(strided(lists) or ()), lists.shape[1]),
        # These tell the kernels which lists may be mostly padding, as those of a prompt's first queries are.
        "counts": lists.where(lists < cache.capacity, -1).amax(1).add_(1),
        "lengths": lists.new_full((batch,), q_len),
    }
    rotary = (q_rope.flatten(0, 1), _readable(pe_cache))
    _attend(out, None, q_nope.flatten(0, 1), cache, cache, rotary, None, None, lists.shape[1], selection)


def attention_metadata(
    plan: Tensor, lengths: Tensor, num_tokens: int, heads: int, cu_seqlens: Tensor | None, *work: Any
) -> None:
    num_items = config.planned_items(device_info(plan.device), num_tokens, heads)
    make_plan(plan, lengths, cu_seqlens, num_tokens, num_items, config.work_of(*work))


def kv_compress_epilog(_: None, x: Tensor, cache: Tensor, slots: Tensor) -> None:
    launch(
        fp8.write_rows,
        slots.numel() if cache.numel() else 0,
        x.device,
        cache=strided(cache.view(torch.uint8)),
        x=strided_rows(x, x.shape[-1]),
        slots=contiguous(slots),
        page_size=cache.shape[1],
        num_pages=cache.shape[0],
        num_warps=1,
        **pdl_options(device_info(x.device)),
    )


@dataclass(frozen=True)
class _Cache:
    rows: Tensor
    table: Tensor | None
    starts: Tensor | None = None
    batch_idx: Tensor | None = None

    @property
    def is_listed(self) -> bool:
        return self.table is not None and self.table.dim() == 1

    @property
    def batch(self) -> int:
        return MAX_POSITIONS if self.is_listed else (self.rows if self.table is None else self.table).shape[0]

    @property
    def capacity(self) -> int:
        return MAX_POSITIONS if self.is_listed else capacity_of(self.rows, self.table)

    @property
    def page_size(self) -> int | None:
        return None if self.table is None else self.rows.shape[1]

    @property
    def argument(self) -> tuple[Any, ...]:
        table = strided(self.table) or (None, 0, 0)
        table += table[1:] if self.is_listed else ()
        by_token = (self.starts, self.batch_idx, None if self.batch_idx is None else self.batch)
        return *_rows_argument(self.rows), *table, self.rows.shape[0], self.capacity, *by_token


def _attend(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    window: _Cache,
    entries: _Cache | None,
    rotary: tuple[Tensor, Tensor] | None,
    sinks: Tensor | None,
    plan: Tensor | None,
    max_keys: int,
    selection: dict[str, Any],
) -> None:
    """`rotary` is the queries' and the keys' channels that are not also values."""
    gpu, (num_tokens, heads, size) = device_info(q.device), q.shape
    rotary_size = rotary[0].shape[2] if rotary else 0
    aligned = all(map(_is_aligned, (q, window.rows, *(rotary or ()), *([entries.rows] if entries else []))))
    tiles = config.tiles_of(gpu, q.dtype, heads, (size, rotary_size), window.rows.dtype == torch.uint8, aligned)
    planned = 0 if plan is None else config.planned_items(gpu, num_tokens, heads)
    num_items = planned or config.even_items(gpu, num_tokens, heads, max_keys)
    shared = {
        "out": out,
        "lse": lse,
        "partial_out": empty(q, (num_items, heads, size)) if num_items > num_tokens else None,
        "partial_stats": empty(q, (num_items, heads, 2), torch.float32) if num_items > num_tokens else None,
        "sinks": contiguous(sinks),
        "plan": contiguous(plan) if planned else None,
        "num_tokens": num_tokens,
        "num_items": num_items,
        "NUM_HEADS": heads,
        "SIZE": size,
        **pdl_options(gpu),
    }
    num_tiles = num_items * ceil_div(heads, tiles.block_m)
    launch(
        sparse_attention_hopper if tiles == config.WARPGROUPS else attend.sparse_attention,
        min(num_tiles, gpu.num_sms) if tiles == config.WARPGROUPS else num_tiles,
        q.device,
        q=strided(q),
        q_rotary=rotary and strided(rotary[0]),
        window=window.argument,
        entries=entries and entries.argument,
        rotary=rotary and _rows_argument(rotary[1]),
        num_seqs=window.batch if window.batch_idx is None else num_tokens,
        ROTARY_SIZE=rotary_size,
        WINDOW_PAGE=window.page_size,
        ENTRY_PAGE=entries and entries.page_size,
        HAS_ENTRIES=entries is not None,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        PRECISION=dot_precision(q.dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.maxnreg,
        **selection,
        **shared,
    )
    if num_items > num_tokens:
        blocks = {"SIZE_PADDED": power_of_two_above(size), "BLOCK_SPLITS": _BLOCK_SPLITS}
        launch(splits.sparse_combine, num_tokens * heads, q.device, **blocks, num_warps=2, **shared)


def _readable(cache: Tensor) -> Tensor:
    """The kernels take a row's channels to be adjacent, and read words from FP8 rows. Other caches are copied."""
    cache = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    is_readable = _is_aligned(cache) if cache.dtype == torch.uint8 else cache.stride(3) == 1
    return cache if is_readable else empty(cache).copy_(cache)


def _is_aligned(tensor: Tensor) -> bool:
    """As Triton sees it, which knows only whether a pointer or a stride is a multiple of 16."""
    _, *outer, inner = strided(tensor) or ()
    return inner == 1 and not any(number % 16 for number in (tensor.data_ptr(), *outer))


def _rows_argument(cache: Tensor) -> tuple[Any, ...]:
    return (strided(cache) or ())[:3]
