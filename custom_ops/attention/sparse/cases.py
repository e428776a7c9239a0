"""Test and benchmark cases of attention over shared keys and values."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.flash.cases import SKIPS_HIDDEN_KEYS
from opweld.custom_ops.attention.sparse import fp8_reference, ops, reference
from opweld.custom_ops.attention.sparse.plan_reference import locate_tokens
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, Exemption, OpCase, Waived, bytes_of, normal
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.paging import capacity_of
from opweld.fake_impls.sparse import FP8_CHANNELS, FP8_ROW_BYTES

RAGGED = (131072, *[1024] * 63)
_PAGE, _WINDOW = 64, 128


def _encoded(values: Tensor) -> Tensor:
    rows = fp8_reference.encode(values)
    return F.pad(rows, (0, FP8_ROW_BYTES - rows.shape[-1]))


def _sample_cache(draw: Draw, batch: int, rows: int, size: int, quantized: bool) -> tuple[Tensor, Tensor | None]:
    """A few of the table's entries name no page."""
    page_size = draw.choice(None, 16, 5)
    pages = batch if page_size is None else 7
    cache = draw.floats((pages, page_size or rows, 1, size))
    table = None if page_size is None else draw.integers((batch, ceil_div(rows, page_size)), -1, pages)
    return draw.lay_out(_encoded(cache)) if quantized else cache, table


def _sample_lengths(draw: Draw, batch: int, tokens: int, most: int) -> Arguments:
    lengths = draw.integers((batch,), -1, most + 9)
    lengths[0] = most
    if draw.choice(False, False, True):
        bounds = draw.integers((batch + 1,), 0, tokens).sort().values
        bounds[0], bounds[-1] = 0, tokens - draw.integer(0, 1)
        return {"seqused_kv": lengths, "cu_seqlens_q": draw.lay_out(bounds)}
    return {"seqused_kv": lengths}


def _sample_attention(quantized: bool, draw: Draw) -> Arguments:
    heads, size = draw.choice((17, 512), (3, 40), (2, 64))
    size = FP8_CHANNELS if quantized else size
    (batch, q_len), length = draw.choice((2, 1), (1, 2), (1, 1), (2, 0)), draw.choice(40 if quantized else 150, 3)
    arguments = _sample_lengths(draw, batch, batch * q_len, length)
    tokens = (batch * q_len,) if "cu_seqlens_q" in arguments else (batch, q_len)
    settings = {"cmp_ratio": draw.choice(1, 4), "ori_win_left": draw.choice(127, 20, 0)}
    arguments["ori_kv"], arguments["ori_block_table"] = _sample_cache(draw, batch, length, size, quantized)
    mode = draw.choice("listed", "all", "window")
    if mode != "window":
        entries = length // settings["cmp_ratio"]
        arguments["cmp_kv"], arguments["cmp_block_table"] = _sample_cache(draw, batch, entries, size, quantized)
        if mode == "listed":
            arguments["cmp_sparse_indices"] = draw.integers((*tokens, 1, draw.choice(length // 2, 2)), -2, entries + 1)
        if draw.choice(False, False, True):
            arguments["cmp_counts"] = draw.integers(tokens, -1, entries + 1)
    if draw.choice(False, False, True):
        arguments["ori_mask"] = draw.lay_out(draw.floats((*tokens, settings["ori_win_left"] + 1)) > 0)
    if draw.choice(False, True):
        lengths, packing = arguments["seqused_kv"], arguments.get("cu_seqlens_q")
        arguments["metadata"] = reference.attention_metadata(lengths, batch * q_len, heads, packing, **settings)
    elif draw.choice(False, True):
        del arguments["seqused_kv"]
    sinks = draw.choice(draw.floats((heads,), torch.float32), None)
    return {"q": draw.floats((*tokens, heads, size)), "sinks": sinks, **arguments, **settings}


def _sample_mla(draw: Draw) -> Arguments:
    heads, size, rotary = draw.choice((17, 512, 64), (3, 40, 8))
    batch, length = draw.choice(2, 1, 0), draw.choice(70, 260, 0)
    cache, table = _sample_cache(draw, batch, length, size, False)
    padding = {}
    if draw.choice(False, True):
        sequences, batch = batch, draw.choice(3, 1)
        padding = {
            "kv_starts": draw.choice(draw.integers((batch,), -1, length // 2), None),
            "mask": draw.choice(draw.lay_out(draw.floats((batch, capacity_of(cache, table))) > 0), None),
            "cache_batch_idx": draw.integers((batch,), -draw.integer(0, 1), sequences),
        }
    return padding | {
        "q_nope": draw.floats((batch, heads, size)),
        "q_rope": draw.floats((batch, heads, rotary)),
        "kv_cache": cache,
        "pe_cache": draw.floats((*cache.shape[:3], rotary)),
        "softmax_scale": 0.07,
        "kv_seqlens": draw.choice(draw.integers((batch,), -1, length + 9), None),
        "block_table": table,
    }


def _sample_sparse_mla(draw: Draw) -> Arguments:
    heads, size, rotary = draw.choice((17, 512, 64), (3, 40, 8), (2, 64, 256))
    tokens, length = draw.choice((2, 1), (1, 3), (2, 0)), draw.choice(70, 2, 0)
    cache, table = _sample_cache(draw, tokens[0], length, size, False)
    return {
        "q_nope": draw.floats((*tokens, heads, size)),
        "q_rope": draw.floats((*tokens, heads, rotary)),
        "kv_cache": cache,
        "pe_cache": draw.floats((*cache.shape[:3], rotary)),
        "indices": draw.integers((*tokens, 1, draw.choice(20, 140, 0)), -2, length + 1),
        "softmax_scale": 0.07,
        "block_table": table,
    }


def _sample_plan(draw: Draw) -> Arguments:
    batch, q_len = draw.choice((5, 1), (3, 4), (120, 1), (384, 1), (1, 400), (2, 0))
    return _sample_lengths(draw, batch, batch * q_len, draw.choice(2000, 10**6)) | {
        "num_tokens": batch * q_len,
        "num_heads": draw.choice(64, 128),
        "cmp_ratio": draw.choice(4, 128),
        "cmp_topk": draw.choice(None, 512, 0),
    }


def _sample_write(draw: Draw) -> Arguments:
    tokens = draw.choice((3,), (2, 2), (0,))
    x = draw.floats((*tokens, FP8_CHANNELS), scale=draw.choice(1.0, 1e-5, 3000.0))
    slots = (5 * draw.integers((x.numel() // FP8_CHANNELS,), 0, 99).argsort() + draw.integer(-2, 4)).view(tokens)
    cache = draw.lay_out(draw.integers((3, 4, 1, FP8_ROW_BYTES), 0, 255).to(torch.uint8))
    return {"x": x, "kv_cache": cache, "slot_mapping": draw.lay_out(slots)}


def _paged(device: torch.device, counts: Sequence[int], width: int = 512) -> tuple[Tensor, Tensor]:
    """So many rows for each sequence, on shuffled pages."""
    pages = torch.tensor([ceil_div(count, _PAGE) for count in counts], device=device)
    used = torch.arange(int(pages.max()), device=device) < pages[:, None]
    table = torch.full(used.shape, -1, dtype=torch.int32, device=device)
    table[used] = torch.randperm(int(pages.sum()), dtype=torch.int32, device=device)
    return normal(device, int(pages.sum()), _PAGE, 1, width), table


def _flash(
    device: torch.device,
    lengths: Sequence[int],
    q_len: int = 1,
    ratio: int = 4,
    top_k: int | None = 512,
    quantized: bool = False,
    planned: bool = False,
) -> Arguments:
    """A layer of DeepSeek-V4-Flash. Only the pages that the window reaches are held."""
    batch, seqused = len(lengths), torch.tensor(lengths, dtype=torch.int32, device=device)
    ring, ring_table = _paged(device, [q_len + _WINDOW + _PAGE] * batch)
    window_table = ring_table[:, torch.arange(ceil_div(max(lengths), _PAGE), device=device) % ring_table.shape[1]]
    entries, entry_table = _paged(device, [length // ratio for length in lengths])
    arguments = {
        "q": normal(device, batch, q_len, 64, 512),
        "ori_kv": _encoded(ring) if quantized else ring,
        "cmp_kv": _encoded(entries) if quantized else entries,
        "ori_block_table": window_table,
        "cmp_block_table": entry_table,
        "seqused_kv": seqused,
        "sinks": normal(device, 64).float(),
        "cmp_ratio": ratio,
    }
    if top_k:
        visible = (locate_tokens(batch * q_len, seqused, None)[1][:, None] + 1) // ratio
        entry = torch.arange(max(lengths) // ratio, device=device)
        chosen = (torch.rand(len(visible), len(entry), device=device) - (entry >= visible).float()).topk(top_k).indices
        arguments["cmp_sparse_indices"] = chosen.where(chosen < visible, -1).int().view(batch, q_len, 1, top_k)
    if planned:
        arguments["metadata"] = reference.attention_metadata(seqused, batch * q_len, 64, None, ratio, top_k)
    return arguments


def _attention_cost(arguments: Arguments) -> Cost:
    """Counts the keys that are visible, and reads each from memory once."""
    q, ratio, indices = arguments["q"], arguments["cmp_ratio"], arguments.get("cmp_sparse_indices")
    seen = locate_tokens(q.shape[0] * q.shape[1], arguments["seqused_kv"], None)[1] + 1
    keys = int(seen.clamp(max=_WINDOW).sum() + ((seen // ratio).sum() if indices is None else (indices >= 0).sum()))
    key_bytes = min(keys * bytes_of(arguments["ori_kv"][0, 0]), bytes_of(arguments["ori_kv"], arguments["cmp_kv"]))
    return Cost(bytes_of(q, q, indices) + key_bytes, 4 * keys * q.shape[2] * q.shape[3])


def _mla(device: torch.device) -> Arguments:
    cache, table = _paged(device, [4096] * 64)
    return {
        "q_nope": normal(device, 64, 128, 512),
        "q_rope": normal(device, 64, 128, 64),
        "kv_cache": cache,
        "pe_cache": normal(device, *cache.shape[:3], 64),
        "softmax_scale": 192**-0.5,
        "block_table": table,
    }


def _mla_cost(arguments: Arguments) -> Cost:
    q, keys = arguments["q_nope"], arguments["block_table"].numel() * _PAGE
    return Cost(
        bytes_of(*arguments.values(), q), 2 * keys * q.shape[1] * (2 * q.shape[2] + arguments["q_rope"].shape[2])
    )


def _sparse_mla(device: torch.device, batch: int, q_len: int, length: int) -> Arguments:
    """A layer of DeepSeek-V3.2, for the last tokens of each sequence."""
    chosen = torch.rand(batch, q_len, 1, length - q_len, device=device).topk(2048).indices
    return {
        "q_nope": normal(device, batch, q_len, 128, 512),
        "q_rope": normal(device, batch, q_len, 128, 64),
        "kv_cache": normal(device, batch, length, 1, 512),
        "pe_cache": normal(device, batch, length, 1, 64),
        "indices": chosen.sort().values.int(),
        "softmax_scale": 192**-0.5,
    }


def _sparse_mla_cost(arguments: Arguments) -> Cost:
    q, rotary, indices = (arguments[name] for name in ("q_nope", "q_rope", "indices"))
    caches = (arguments["kv_cache"], arguments["pe_cache"])
    key_bytes = min(indices.numel() * bytes_of(*(cache[0, 0] for cache in caches)), bytes_of(*caches))
    operations = 2 * indices.numel() * q.shape[2] * (2 * q.shape[3] + rotary.shape[3])
    return Cost(bytes_of(q, q, rotary, indices) + key_bytes, operations)


def _plan(device: torch.device) -> Arguments:
    return {
        "seqused_kv": torch.tensor(RAGGED, device=device),
        "num_tokens": len(RAGGED),
        "num_heads": 64,
        "cmp_ratio": 128,
    }


def _write(device: torch.device) -> Arguments:
    cache = torch.zeros(128, _PAGE, 1, FP8_ROW_BYTES, dtype=torch.uint8, device=device)
    return {
        "x": normal(device, 8192, FP8_CHANNELS),
        "kv_cache": cache,
        "slot_mapping": torch.randperm(8192, device=device),
    }


_NAN_BYTES = Exemption(Waived.ALL, "NaN", "It stores bfloat16 as bytes, and casts do not agree on a NaN's bits.")

CASES = (
    OpCase.of(
        ops.sparse_attn_sharedkv,
        partial(_sample_attention, False),
        {
            "prefill-8192-top512": partial(_flash, lengths=[8192], q_len=8192),
            "decode-b128-top512": partial(_flash, lengths=[8192] * 128),
            "ragged-r128": partial(_flash, lengths=RAGGED, ratio=128, top_k=None, planned=True),
            "ragged-r4": partial(_flash, lengths=RAGGED, top_k=None, planned=True),
        },
        differentiable=("q", "ori_kv", "cmp_kv", "sinks"),
        forward_only=("decode-b128-top512", "ragged-r128", "ragged-r4"),
        measure=_attention_cost,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
    OpCase.of(
        ops.sparse_mla,
        _sample_sparse_mla,
        {
            "prefill-1024x32768": partial(_sparse_mla, batch=1, q_len=1024, length=32768),
            "decode-b64-32768": partial(_sparse_mla, batch=64, q_len=1, length=32768),
        },
        differentiable=("q_nope", "q_rope", "kv_cache", "pe_cache"),
        forward_only=("decode-b64-32768",),
        measure=_sparse_mla_cost,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
    OpCase.of(
        ops.kv_quant_sparse_attn_sharedkv,
        partial(_sample_attention, True),
        {"decode-b128-top512": partial(_flash, lengths=[8192] * 128, quantized=True)},
        measure=_attention_cost,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
    OpCase.of(ops.mla_decode, _sample_mla, {"b64-4096": _mla}, measure=_mla_cost, exemptions=(SKIPS_HIDDEN_KEYS,)),
    OpCase.of(ops.sparse_attn_sharedkv_metadata, _sample_plan, {"ragged": _plan}),
    OpCase.of(ops.kv_quant_sparse_attn_sharedkv_metadata, _sample_plan, {"ragged": _plan}),
    OpCase.of(ops.kv_compress_epilog, _sample_write, {"t8192": _write}, exemptions=(_NAN_BYTES,)),
)
