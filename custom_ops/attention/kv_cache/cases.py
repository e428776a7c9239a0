"""Test and benchmark cases of the cache ops."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.cases import SKIPS_HIDDEN_KEYS
from opweld.custom_ops.attention.kv_cache import ops
from opweld.custom_ops.attention.kv_cache.codec_reference import encode
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.kv_cache import CODECS, FORMATS, ROPE_LAYOUTS, STATIC, capacity_of

_SCALES = ("k_scales", "v_scales")
_BENCHMARK_PAGE = 64
_OF_A_TOKEN = ("q", "k", "v", "cos", "sin", "q_norm_weight", "k_norm_weight")


def _encoded(k: Tensor, v: Tensor, format: str) -> Arguments:
    key_codec, value_codec = CODECS[format]
    tensors = (*encode(k, key_codec, rotate=True), *encode(v, value_codec, rotate=False))
    return dict(zip(("k_cache", "k_scales", "v_cache", "v_scales"), tensors, strict=True))


def _sample_sizes(draw: Draw, format: str) -> tuple[int, int]:
    if format != "16-bit":
        return draw.choice((64, 64), (128, 128), (256, 64))
    return draw.choice((64, 64), (128, 128), (24, 40), (192, 128), (512, 512))


def _sample_cache(draw: Draw, batch: int, heads: int, sizes: tuple[int, int], format: str) -> Arguments:
    """A cache full of random rows. A block table is a shuffle of its pages, and of two that it does not have."""
    page_size, pages_each = draw.choice((150, 0), (16, 9), (64, 3), (5, 11), (0, 0))
    pages, table = batch, None
    if pages_each:
        pages = max(batch * pages_each - 2, 0)
        table = draw.lay_out(draw.floats((batch * pages_each,)).argsort().view(batch, pages_each) - 1)
    k, v = (draw.floats((pages, heads, page_size, size)) for size in sizes)
    tensors = {name: x if x is None else draw.lay_out(x) for name, x in _encoded(k, v, format).items()}
    return tensors | {"block_table": table, "format": format}


def _sample_append(draw: Draw, formats: tuple[str, ...] = tuple(CODECS)) -> Arguments:
    format, (batch, heads), length = (
        draw.choice(*formats),
        draw.choice((2, 2), (1, 3), (0, 1)),
        draw.choice(1, 3, 37, 0),
    )
    sizes = _sample_sizes(draw, format)
    cache = _sample_cache(draw, batch, heads, sizes, format)
    capacity = capacity_of(cache["k_cache"], cache["block_table"])
    scattered = draw.floats((capacity + 80,)).argsort()[: batch * length].view(batch, length) - 40
    firsts = (draw.integers(shape, -2, capacity + 2) for shape in ((batch,), ()))
    return cache | {
        "k": draw.floats((batch, heads, length, sizes[0])),
        "v": draw.floats((batch, heads, length, sizes[1])),
        "positions": draw.choice(*firsts, draw.lay_out(scattered)),
        "counts": draw.choice(None, draw.integers((batch,), -1, length + 1)),
        "static_scales": draw.floats((2, heads), scale=0.01).abs().nan_to_num(1) if format == STATIC else None,
    }


def _sample_rope_append(draw: Draw) -> Arguments:
    # A key that differs in its last bit may take another code, so the quantised formats have a test of their own.
    arguments = _sample_append(draw, ("16-bit",))
    return arguments | _sample_rotation(draw, *arguments["k"].shape)


def _sample_rotation(draw: Draw, batch: int, heads: int, length: int, head_size: int) -> Arguments:
    rotated = draw.choice(head_size, head_size // 2)
    table = (*draw.choice((batch,), (1,), ()), length, draw.choice(rotated, rotated // 2))
    normed = draw.choice(True, False)
    return {
        "q": draw.floats((batch, 2 * heads, length, head_size)),
        "cos": draw.floats(table),
        "sin": draw.floats(table),
        "layout": draw.choice(*ROPE_LAYOUTS),
        "rotary_dim": rotated,
        "q_norm_weight": draw.floats((head_size,)) if normed else None,
        "k_norm_weight": draw.floats((head_size,)) if normed else None,
        "weight_offset": draw.choice(0.0, 1.0),
    }


def _sample_mask(draw: Draw, shape: tuple[int, ...]) -> Tensor:
    values = draw.floats(tuple(draw.choice(size, 1) for size in shape[:3]) + shape[3:])
    hidden = torch.full_like(values, torch.finfo(draw.dtype).min)
    return draw.lay_out(draw.choice(values > 0, values, hidden.where(values > 0, 0)))


def _sample_attention(draw: Draw) -> Arguments:
    format, q_len = draw.choice("16-bit", *CODECS), draw.choice(1, 1, 3, 16, 40, 0)
    batch, heads, key_heads = draw.choice((2, 4, 2), (1, 3, 1), (3, 1, 1), (0, 2, 2))
    sizes = _sample_sizes(draw, format)
    cache = _sample_cache(draw, batch, key_heads, sizes, format)
    capacity = capacity_of(cache["k_cache"], cache["block_table"])
    left, right = draw.choice((-1, -1), (-1, -1), (70, -1), (7, 3))
    extras = {
        "softcap": 2.0,
        "scale": -0.1,
        "causal": False,
        "bottom_right": False,
        "sinks": draw.floats((heads,)),
        "alibi_slopes": draw.floats(draw.choice((heads,), (batch, heads)), torch.float32, scale=0.02),
        "mask": _sample_mask(draw, (batch, heads, q_len, capacity)),
        "starts": draw.integers((batch,), -1, capacity // 2),
        "q_lengths": draw.integers((batch,), 0, q_len + 1),
    }
    arguments = {name: value for name, value in extras.items() if draw.choice(False, False, True)}
    if draw.choice(False, False, True):
        arguments["q_rope"] = draw.floats((batch, heads, q_len, 24))
        arguments["k_rope_cache"] = draw.floats((*cache["k_cache"].shape[:3], 24))
    lengths = (draw.integers(shape, -1, capacity + 9) for shape in ((batch,), ()))
    arguments |= {"q": draw.floats((batch, heads, q_len, sizes[0])), "lengths": draw.choice(*lengths, None)}
    return arguments | cache | {"window_left": left, "window_right": right}


def _sample_new_token(draw: Draw) -> Arguments:
    """The position is the last that is read, or any other, which may lie outside the cache."""
    (batch, heads), capacity = draw.choice((2, 2), (1, 1), (0, 1)), draw.choice(150, 20, 0)
    sizes = _sample_sizes(draw, "16-bit")
    lengths = draw.integers(draw.choice((batch,), ()), -1, capacity + 9)
    extras = {
        "softcap": 2.0,
        "scale": -0.1,
        "causal": False,
        "window_left": 70,
        "sinks": draw.floats((2 * heads,)),
        "mask": _sample_mask(draw, (batch, 2 * heads, 1, capacity)),
        "starts": draw.integers((batch,), -1, capacity // 2),
    }
    arguments = {name: value for name, value in extras.items() if draw.choice(False, False, True)}
    for name, size in zip("kv", sizes, strict=True):
        arguments[name] = draw.floats((batch, heads, 1, size))
        arguments[f"{name}_cache"] = draw.floats((batch, heads, capacity, size))
    positions = draw.choice(lengths - 1, draw.integers((batch, 1), -2, capacity + 2))
    return arguments | {"lengths": lengths, "positions": positions} | _sample_rotation(draw, batch, heads, 1, sizes[0])


def _sample_step(draw: Draw) -> Arguments:
    format, (heads, key_heads) = draw.choice("16-bit", "16-bit", *CODECS), draw.choice((4, 2), (7, 1), (1, 1))
    sizes, (page_size, num_pages) = (
        _sample_sizes(draw, format),
        draw.choice((64, 4), (16, 9), (5, 11), (128, 2), (8, 0)),
    )
    k, v = (draw.floats((num_pages, key_heads, page_size, size)) for size in sizes)
    cache = {name: x if x is None else draw.lay_out(x) for name, x in _encoded(k, v, format).items()}
    tokens, totals = draw.choice(
        (3, (0, 1, 2, 2)), (24, (0, 1, 1, 21)), (3, (1, 1, 4, 4)), (20, (-1, 18, 9, 19)), (2, (0,)), (0, (0, 0))
    )
    sequences, listed = len(totals) - 1, num_pages + 1
    extras = {
        "softcap": 2.0,
        "scale": -0.1,
        "sinks": draw.floats((heads,)),
        "window_left": draw.choice(0, 7, 100),
    }
    return (
        {name: value for name, value in extras.items() if draw.choice(False, False, True)}
        | cache
        | {
            "q": draw.floats((tokens, heads, sizes[0])),
            "cu_seqlens_q": draw.lay_out(torch.tensor(totals, dtype=draw.choice(torch.int32, torch.int64))),
            "lengths": draw.integers((sequences,), -1, listed * page_size),
            "pages": draw.integers((listed,), *draw.choice((0, max(num_pages - 1, 0)), (-1, num_pages))),
            "page_offsets": draw.integers((sequences,), -1, 1),
            "format": format,
        }
    )


def _sample_merge(draw: Draw) -> Arguments:
    shape = draw.choice((2, 3, 1, 64), (1, 2, 45, 40), (1, 1, 3, 512), (0, 2, 3, 8))
    arguments: Arguments = {}
    for side in "ab":
        lse = draw.floats(shape[:3], torch.float32, scale=4)
        arguments |= {f"out_{side}": draw.floats(shape), f"lse_{side}": lse.masked_fill_(lse < -2, -torch.inf)}
    return arguments


def _paged(device: torch.device, batch: int, length: int, format: str) -> Arguments:
    pages_each = -(-length // _BENCHMARK_PAGE)
    k, v = (normal(device, batch * pages_each, 8, _BENCHMARK_PAGE, 128) for _ in "kv")
    table = torch.randperm(batch * pages_each, dtype=torch.int32, device=device).view(batch, pages_each)
    return _encoded(k, v, format) | {"block_table": table, "format": format}


def _decode(device: torch.device, batch: int, length: int, format: str = "16-bit") -> Arguments:
    lengths = torch.full((batch,), length, dtype=torch.int32, device=device)
    return {"q": normal(device, batch, 32, 1, 128), "lengths": lengths, **_paged(device, batch, length, format)}


def _step(
    device: torch.device, sequences: Sequence[tuple[int, int]], format: str = "16-bit", head_size: int = 128
) -> Arguments:
    """Each sequence is its number of queries and its length."""

    def totals(counts: Iterable[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    counts, lengths = zip(*sequences, strict=True)
    page_counts = [-(-length // _BENCHMARK_PAGE) for length in lengths]
    k, v = (normal(device, sum(page_counts), 8, _BENCHMARK_PAGE, head_size) for _ in "kv")
    return _encoded(k, v, format) | {
        "q": normal(device, sum(counts), 32, head_size),
        "cu_seqlens_q": totals(counts),
        "lengths": totals(lengths).diff(),
        "pages": torch.randperm(len(k), dtype=torch.int32, device=device),
        "page_offsets": totals(page_counts)[:-1],
        "format": format,
    }


def _decoding(count: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    return [(1, shortest + (longest - shortest) * (index * 37 % count) // count) for index in range(count)]


def _prompt(device: torch.device, format: str = "16-bit", tokens: int = 8192) -> Arguments:
    k, v = (normal(device, 1, 8, tokens, 128) for _ in "kv")
    first = torch.zeros((), dtype=torch.int32, device=device)
    return {"k": k, "v": v, "positions": first, **_paged(device, 1, tokens, format)}


def _rotated_prompt(device: torch.device, tokens: int = 8192) -> Arguments:
    tables = {name: normal(device, tokens, 128) for name in ("cos", "sin")}
    gains = {name: normal(device, 128) for name in ("q_norm_weight", "k_norm_weight")}
    return {"q": normal(device, 1, 32, tokens, 128), **tables, **gains, **_prompt(device, tokens=tokens)}


def _new_token(device: torch.device) -> Arguments:
    rotation = {name: value for name, value in _rotated_prompt(device, 1).items() if name in _OF_A_TOKEN}
    caches = {name: normal(device, 1, 8, 4096, 128) for name in ("k_cache", "v_cache")}
    return rotation | caches | {"positions": torch.tensor(4095, device=device)}


def _states(device: torch.device) -> Arguments:
    outs = {name: normal(device, 1, 32, 8192, 128) for name in ("out_a", "out_b")}
    return outs | {name: normal(device, 1, 32, 8192).float() for name in ("lse_a", "lse_b")}


def _append_cost(arguments: dict[str, Any]) -> Cost:
    """The workloads fill their caches, so every tensor is moved once, and the queries twice."""
    return Cost(bytes_of(*arguments.values(), arguments.get("q")), 0)


def _step_cost(arguments: dict[str, Any]) -> Cost:
    """Only the filled slots are counted, and the pairs that a query sees."""
    q, counts, lengths = arguments["q"], arguments["cu_seqlens_q"].diff().long(), arguments["lengths"].long()
    slot = bytes_of(
        *(arguments[name][0, :, 0] for name in ("k_cache", "v_cache", *_SCALES) if arguments[name] is not None)
    )
    pairs = int((counts * lengths - counts * (counts - 1) // 2).sum()) if counts.max() > 1 else 0
    return Cost(2 * bytes_of(q) + slot * int(lengths.sum()), 4 * pairs * q[0].numel())


CASES = (
    OpCase.of(
        ops.cache_attention,
        _sample_attention,
        {
            "1x4096": partial(_decode, batch=1, length=4096),
            "1x70000": partial(_decode, batch=1, length=70_000),
            "32x4096": partial(_decode, batch=32, length=4096),
            **{f"1x70000-{name}": partial(_decode, batch=1, length=70_000, format=name) for name in list(FORMATS)[1:]},
        },
        stored=_SCALES,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
    OpCase.of(
        ops.paged_attention,
        _sample_step,
        {
            "decode-32x4096": partial(_step, sequences=[(1, 4096)] * 32),
            "decode-256": partial(_step, sequences=_decoding(256, 1000, 2000)),
            **{
                f"decode-256-{name}": partial(_step, sequences=_decoding(256, 1000, 2000), format=name)
                for name in list(FORMATS)[1:]
            },
            "decode-128-d64": partial(_step, sequences=_decoding(128, 100, 1500), head_size=64),
            "decode-uneven": partial(_step, sequences=[*_decoding(63, 1, 1000), (1, 100_000)]),
            "prefill-8x1000": partial(_step, sequences=[(1000, 1000)] * 8),
            "prefill-32-after-70000": partial(_step, sequences=[(32, 70_032)]),
            "mixed": partial(_step, sequences=[*_decoding(255, 1000, 2000), (2048, 8192)]),
        },
        measure=_step_cost,
        stored=_SCALES,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
    OpCase.of(
        ops.kv_cache_append,
        _sample_append,
        {f"8192-{name}": partial(_prompt, format=name) for name in FORMATS},
        measure=_append_cost,
        stored=_SCALES,
    ),
    OpCase.of(ops.rope_cache_append, _sample_rope_append, {"8192": _rotated_prompt}, measure=_append_cost),
    OpCase.of(ops.rope_cache_attention, _sample_new_token, {"1x4096": _new_token}, exemptions=(SKIPS_HIDDEN_KEYS,)),
    OpCase.of(ops.merge_attention_states, _sample_merge, {"32x8192": _states}),
)
