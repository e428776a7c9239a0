"""Test and benchmark cases of attention."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import ops
from opweld.custom_ops.attention.flash.window import local_window
from opweld.custom_ops.runtime.case import (
    NOT_FINITE,
    Arguments,
    Cost,
    Draw,
    Exemption,
    OpCase,
    Waived,
    bytes_of,
    normal,
)
from opweld.fake_impls.flash import noise_shape


def _sample_lengths(draw: Draw) -> tuple[int, int]:
    return draw.choice((70, 70), (257, 300), (1, 130), (128, 256), (140, 33), (5, 1), (16, 520), (0, 4), (3, 0))


def _sample_window(draw: Draw) -> Arguments:
    left, right = draw.choice((-1, -1), (-1, -1), (140, -1), (7, 3), (0, 0))
    causal, bottom_right = draw.choice(False, True), draw.choice(False, True)
    return {"causal": causal, "bottom_right": bottom_right, "window_left": left, "window_right": right}


def _sample_mask(draw: Draw, batch: int, heads: int, q_len: int, k_len: int) -> Arguments:
    shape = (draw.choice(batch, 1), draw.choice(1, heads), draw.choice(q_len, q_len, 1), k_len)
    rows, columns = torch.arange(shape[2])[:, None], torch.arange(k_len)
    padding = draw.integers((*shape[:2], 1, 1), 0, k_len).cpu()
    visible = draw.choice(
        (columns <= rows + k_len - shape[2]) & (columns >= padding // 2),
        columns >= padding,
        (rows // 128 + columns // 128) % 2 == 0,
        draw.floats(shape).cpu() > 0,
    ).expand(shape)
    form = draw.choice("boolean", "minimum", "infinite", "bias", "fill", "filled bias")
    if form in ("boolean", "fill"):
        return {"mask": draw.lay_out(visible), "mask_fill": -1e30 if form == "fill" else None}
    dtype = draw.choice(draw.dtype, torch.float32)
    values = draw.floats(shape, dtype).cpu() if form.endswith("bias") else torch.zeros(shape, dtype=dtype)
    if form == "filled bias":
        return {"mask": draw.lay_out(values.where(visible, torch.finfo(dtype).min)), "mask_fill": -60_000.0}
    return {"mask": draw.lay_out(values.where(visible, torch.finfo(dtype).min if form == "minimum" else -torch.inf))}


def _sample_summary(draw: Draw) -> Arguments:
    q_len, k_len = draw.choice(_sample_lengths(draw), (270, 520), (2, 9000))
    records = 2 if q_len * k_len < 10_000 else 1
    return {
        "q_len": q_len,
        "k_len": k_len,
        **_sample_window(draw),
        **_sample_mask(draw, records, records, q_len, k_len),
    }


def _sample_attention(draw: Draw) -> Arguments:
    q_len, k_len = _sample_lengths(draw)
    head_size, value_size = draw.choice((64, 64), (128, 128), (24, 16), (192, 128), (256, 256), (5, 40))
    if q_len * k_len < (200 if draw.dtype == torch.float32 else 5000) and draw.choice(False, False, True):
        head_size, value_size = draw.choice((320, 320), (40, 264), (264, 24))
    # The interpreter takes a millisecond for each step, and float32 tiles are small.
    few_heads = q_len * k_len > 10_000 and (draw.dtype == torch.float32 or head_size > 128)
    few_heads |= max(head_size, value_size) > 256
    batch, heads, kv_heads = (1, 2, 1) if few_heads else draw.choice((2, 2, 1), (1, 1, 1), (1, 4, 2), (0, 2, 2))
    arguments = {
        "q": draw.floats((batch, heads, q_len, head_size)),
        "k": draw.floats((batch, kv_heads, k_len, head_size)),
        "v": draw.floats((batch, kv_heads, k_len, value_size)),
        "sinks": draw.choice(None, draw.floats((heads,))),
        "scale": draw.choice(None, 0.05, -0.1),
        "softcap": draw.choice(0.0, 0.0, 2.0),
        **_sample_window(draw),
    }
    masking = _sample_mask(draw, batch, heads, q_len, k_len) if draw.choice(True, False) else {}
    return arguments | masking | {"alibi_slopes": _sample_slopes(draw, batch, heads)} | _sample_dropout(draw, arguments)


def _sample_dropout(draw: Draw, arguments: Arguments) -> Arguments:
    if not (dropout_p := draw.choice(0.0, 0.0, 0.3)):
        return {}
    words = draw.integers(noise_shape(arguments["q"], arguments["k"]), -(2**31), 2**31 - 1)
    return {"dropout_p": dropout_p, "noise": draw.lay_out(words.int())}


def _sample_slopes(draw: Draw, batch: int, heads: int) -> Tensor | None:
    shape = draw.choice(None, None, (heads,), (batch, heads))
    return shape and draw.lay_out(draw.floats(shape, torch.float32, scale=0.1).abs())


def _sample_varlen(draw: Draw) -> Arguments:
    # Tokens, and the running totals. Some leave tokens out, and some are out of order or out of range.
    (q_len, q_totals), (k_len, k_totals) = draw.choice(
        ((20, [0, 3, 20]), (20, None)),
        ((9, [2, 8]), (70, [1, 67])),
        ((2, [0, 1, 2]), (30, [0, 30, 30])),
        ((20, [12, -5, 99]), (6, [0, 2, 6])),
        ((3, [0]), (0, [0])),
        ((0, [0, 0]), (4, [0, 4])),
    )
    (heads, kv_heads), (head_size, value_size) = (
        draw.choice((1, 1), (1, 1), (2, 1)),
        draw.choice((64, 64), (24, 16), (5, 40)),
    )
    index_dtype = draw.choice(torch.int32, torch.int64)
    arguments = {
        "q": draw.floats((heads, q_len, head_size)),
        "k": draw.floats((kv_heads, k_len, head_size)),
        "v": draw.floats((kv_heads, k_len, value_size)),
        "cu_seqlens_q": draw.lay_out(torch.tensor(q_totals, dtype=index_dtype)),
        "cu_seqlens_k": k_totals and draw.lay_out(torch.tensor(k_totals, dtype=index_dtype)),
        "scale": draw.choice(None, -0.1),
        "softcap": draw.choice(0.0, 0.0, 2.0),
        "alibi_slopes": _sample_slopes(draw, len(q_totals) - 1, heads),
        **_sample_window(draw),
    }
    return arguments | _sample_dropout(draw, arguments)


def _causal_mask(device: torch.device, batch: int, length: int) -> Tensor:
    return torch.ones(batch, 1, length, length, dtype=torch.bool, device=device).tril()


def _workload(device: torch.device, head_size: int = 128, dense_mask: bool = False, **variant: Any) -> Arguments:
    batch, length = 2, 8192
    q, k, v = (normal(device, batch, heads, length, head_size) for heads in (32, 8, 8))
    masking = {"mask": _causal_mask(device, batch, length)} if dense_mask else {"causal": True}
    if variant.get("dropout_p"):
        variant["noise"] = ops.dropout_noise(q, k)
    return {"q": q, "k": k, "v": v, **masking, **variant}


def _sweep_workload(device: torch.device, head_size: int, causal: bool, length: int) -> Arguments:
    """16,384 tokens in all."""
    q, k, v = (normal(device, 16384 // length, heads, length, head_size) for heads in (32, 8, 8))
    return {"q": q, "k": k, "v": v, "causal": causal}


SWEEP = {
    f"sweep-d{size}-{'causal' if causal else 'full'}-{length}": partial(
        _sweep_workload, head_size=size, causal=causal, length=length
    )
    for size, causal, length in itertools.product((64, 128, 256), (True, False), (2048, 4096, 8192, 16384))
}


def _short_workload(device: torch.device, batch: int, length: int, heads: int, is_padded: bool = False) -> Arguments:
    """As in encoders, with heads of 64. If padded, about half the keys are real."""
    arguments = {name: normal(device, batch, length, heads, 64).transpose(1, 2) for name in "qkv"}
    if is_padded:
        lengths = torch.arange(batch, device=device) * 37 % batch * length // batch + length // batch
        arguments["mask"] = torch.arange(length, device=device) < lengths.view(-1, 1, 1, 1)
    return arguments


SHORT = {
    f"short-{batch}x{length}": partial(_short_workload, batch=batch, length=length, heads=heads)
    for batch, length, heads in ((256, 128, 12), (128, 197, 16), (64, 512, 12))
}


def _biased_workload(device: torch.device) -> Arguments:
    """As in T5: a learnt bias for each head, which the batch shares."""
    q, k, v = (normal(device, 8, 16, 2048, 64) for _ in range(3))
    return {"q": q, "k": k, "v": v, "mask": normal(device, 1, 16, 2048, 2048)}


def _padded_workload(device: torch.device) -> Arguments:
    """As in BERT's training: sequences of 256 to 512 tokens, and dropout."""
    q, k, v = (normal(device, 32, 512, 12, 64).transpose(1, 2) for _ in range(3))
    visible = torch.arange(512, device=device) < torch.linspace(256, 512, 32, device=device).view(-1, 1, 1, 1)
    mask = visible.expand(-1, -1, 512, -1).contiguous()
    return {"q": q, "k": k, "v": v, "mask": mask, "dropout_p": 0.1, "noise": ops.dropout_noise(q, k)}


def _wide_workload(device: torch.device, head_size: int) -> Arguments:
    return {name: normal(device, 1, 32, 8192, head_size) for name in "qkv"}


def _varlen_workload(device: torch.device) -> Arguments:
    totals = [0, *itertools.accumulate((6000, 300, 4100, 77, 2500, 1024, 1900, 483))]
    q, k, v = (normal(device, totals[-1], heads, 128).transpose(0, 1) for heads in (32, 8, 8))
    cu_seqlens = torch.tensor(totals, dtype=torch.int32, device=device)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens, "causal": True}


def _varlen_cost(arguments: Arguments) -> Cost:
    q_totals, k_totals = arguments["cu_seqlens_q"], arguments.get("cu_seqlens_k")
    q_spans, k_spans = (itertools.pairwise(x.tolist()) for x in (q_totals, q_totals if k_totals is None else k_totals))
    costs = [
        _attention_cost(
            arguments | {name: arguments[name][None, :, slice(*queries if name == "q" else keys)] for name in "qkv"}
        )
        for queries, keys in zip(q_spans, k_spans, strict=True)
    ]
    return Cost(sum(cost.bytes_moved for cost in costs), sum(cost.operations for cost in costs))


def _attention_cost(arguments: Arguments) -> Cost:
    """Only the pairs that a query sees are counted."""
    q, k, v, mask = (arguments.get(name) for name in ("q", "k", "v", "mask"))
    assert q is not None and k is not None and v is not None
    (batch, heads, q_len, head_size), (_, _, k_len, value_size) = q.shape, v.shape
    defaults = {"causal": False, "bottom_right": False, "window_left": -1, "window_right": -1}
    window = local_window(q_len, k_len, *(arguments.get(name, default) for name, default in defaults.items()))
    visible = torch.ones(q_len, k_len, dtype=torch.bool, device=q.device).triu(window.min_diag).tril(window.max_diag)
    if mask is not None:
        visible = visible & (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min)
    pairs = int(visible.sum()) * batch * heads * q_len * k_len // max(visible.numel(), 1)
    written = batch * heads * q_len * value_size * q.element_size()
    return Cost(bytes_of(q, k, v, mask) + written, 2 * pairs * (head_size + value_size))


SKIPS_HIDDEN_KEYS = Exemption(
    Waived.PROPAGATION, NOT_FINITE, "The reference multiplies a hidden value by 0, where the kernel skips its tile."
)
_EXEMPTIONS = (
    SKIPS_HIDDEN_KEYS,
    Exemption(
        Waived.GRADIENTS,
        "(outliers|large values|values near float16's limit) in (?!v$)",
        "Backward recomputes the probabilities from a float32 log-sum-exp, whose rounding grows with the scores.",
    ),
    Exemption(
        Waived.ALL,
        "values near float16's limit in v$",
        "The scores' gradient overflows as an operand of the tensor cores, before the scale that would shrink it.",
        dtypes=(torch.float16,),
    ),
)

CASES = (
    OpCase.of(
        ops.flash_attention,
        _sample_attention,
        {
            "causal": _workload,
            "softcap": partial(_workload, softcap=50.0),
            "dense-mask": partial(_workload, dense_mask=True),
            "dropout": partial(_workload, dropout_p=0.1),
            "padded-dropout": _padded_workload,
            "bias": _biased_workload,
            "window": partial(_workload, window_left=1023),
            "sinks": lambda device: _workload(device, sinks=normal(device, 32)),
            **SHORT,
            "padded": partial(_short_workload, batch=64, length=512, heads=12, is_padded=True),
            **SWEEP,
            **{f"full-d{size}": partial(_wide_workload, head_size=size) for size in (512, 1024)},
        },
        differentiable=("q", "k", "v", "sinks", "mask"),
        measure=_attention_cost,
        private_outputs=(2,),
        sums_stored_output=True,
        exemptions=_EXEMPTIONS,
    ),
    OpCase.of(
        ops.varlen_attention,
        _sample_varlen,
        {"causal": _varlen_workload},
        differentiable=("q", "k", "v"),
        measure=_varlen_cost,
        private_outputs=(2,),
        sums_stored_output=True,
        exemptions=_EXEMPTIONS,
    ),
    OpCase.of(
        ops.summarize_mask,
        _sample_summary,
        {"2x8192x8192": lambda device: {"mask": _causal_mask(device, 2, 8192), "q_len": 8192, "k_len": 8192}},
    ),
)
