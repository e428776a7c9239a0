"""Baselines for the cache ops. The references are none: they copy the whole cache, or wait for the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from opweld.benchmarks.baselines.attention import sdpa
from opweld.benchmarks.baselines.entrants import Function, Lineup, OnOwnInputs, as_is, under_inductor
from opweld.custom_ops.attention.kv_cache.codec_reference import decode, encode, hadamard
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.layers.norm.reference import rms_norm
from opweld.custom_ops.layers.rope.reference import rope
from opweld.custom_ops.runtime.case import Arguments
from opweld.fake_impls.kv_cache import FORMATS


def _in_16_bits(arguments: Arguments) -> Arguments:
    """The same pages, holding what their codes stand for."""
    if arguments["k_scales"] is None:
        return arguments
    key_codec, value_codec = FORMATS[arguments["format"]]
    k = hadamard(decode(arguments["k_cache"], arguments["k_scales"], key_codec)).to(arguments["q"].dtype)
    v = decode(arguments["v_cache"], arguments["v_scales"], value_codec).to(arguments["q"].dtype)
    return arguments | {"k_cache": k, "v_cache": v, "k_scales": None, "v_scales": None, "format": "16-bit"}


def _unpaged(arguments: Arguments) -> Arguments:
    """Exactly the filled keys, in order. The workloads' sequences all have one length."""
    plain, table, length = _in_16_bits(arguments), arguments["block_table"], int(arguments["lengths"][0])
    k, v = (plain[name][table].transpose(1, 2).flatten(2, 3)[:, :, :length] for name in ("k_cache", "v_cache"))
    return {"q": arguments["q"], "k": k.contiguous(), "v": v.contiguous()}


def _with_block_table(step: Arguments) -> Arguments:
    """A step that only decodes, as the arguments of `cache_attention`."""
    most_pages = -(-int(step["lengths"].max()) // step["k_cache"].shape[2])
    entries = step["page_offsets"][:, None] + torch.arange(most_pages, device=step["q"].device)
    cache = {name: step[name] for name in ("k_cache", "v_cache", "k_scales", "v_scales", "format", "lengths")}
    return cache | {"q": step["q"][:, :, None], "block_table": step["pages"][entries.clamp(max=len(step["pages"]) - 1)]}


def _packed(step: Arguments) -> Arguments:
    """A step's filled keys laid end to end, as the arguments of `varlen_attention`."""
    lengths, page_size = step["lengths"], step["k_cache"].shape[2]
    positions = torch.cat([torch.arange(length, device=lengths.device) for length in lengths.tolist()])
    pages = step["pages"][step["page_offsets"].repeat_interleave(lengths) + positions // page_size]
    k, v = (step[name][pages, :, positions % page_size].transpose(0, 1) for name in ("k_cache", "v_cache"))
    totals = {"cu_seqlens_q": step["cu_seqlens_q"], "cu_seqlens_k": F.pad(lengths.cumsum(0), (1, 0))}
    return {"q": step["q"].transpose(0, 1), "k": k, "v": v, "causal": True, "bottom_right": True, **totals}


def _one_token_by_sdpa(backend: SDPBackend) -> OnOwnInputs:
    def prepare(arguments: Arguments) -> Function:
        attend = sdpa(backend)(arguments)
        return lambda **operands: attend(**operands)[:, :, 0]

    return OnOwnInputs(lambda step: _unpaged(_with_block_table(step)), prepare)


def _append(k: Tensor, v: Tensor, positions: Tensor, block_table: Tensor, format: str, **cache: Any) -> None:
    """Unlike the op, this trusts the positions and the table."""
    places, page_size = positions + torch.arange(k.shape[2], device=k.device), cache["k_cache"].shape[2]
    key_codec, value_codec = FORMATS[format]
    encoded = (*encode(k, key_codec, rotate=True), *encode(v, value_codec, rotate=False))
    for name, rows in zip(("k_cache", "k_scales", "v_cache", "v_scales"), encoded, strict=True):
        if rows is not None:
            cache[name][block_table[:, places // page_size], :, places % page_size] = rows.transpose(1, 2)


def _rope_append(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_norm_weight: Tensor, k_norm_weight: Tensor, **rest: Any
) -> Tensor:
    q, turned = rope(rms_norm(q, q_norm_weight, 1e-6), rms_norm(k, k_norm_weight, 1e-6), cos, sin)
    assert turned is not None
    _append(turned, **rest)
    return q


def _in_two_ops(k_cache: Tensor, v_cache: Tensor, **token: Tensor) -> Tensor:
    unpaged = dict.fromkeys(("block_table", "k_scales", "v_scales"))
    q = CASES["rope_cache_append"].op(k_cache=k_cache, v_cache=v_cache, **unpaged, **token)
    return CASES["cache_attention"].op(q, k_cache, v_cache)[0]


_UNPAGED: Lineup = {
    "FlashAttention-2": OnOwnInputs(_unpaged, sdpa(SDPBackend.FLASH_ATTENTION)),
    "cuDNN": OnOwnInputs(_unpaged, sdpa(SDPBackend.CUDNN_ATTENTION)),
}
_QUANTIZED = _UNPAGED | {"16-bit cache": OnOwnInputs(_in_16_bits, as_is(CASES["cache_attention"].op))}
_DECODING: Lineup = {
    "cache_attention": OnOwnInputs(
        _with_block_table, as_is(lambda **arguments: CASES["cache_attention"].op(**arguments)[0][:, :, 0])
    )
}
_PREFILLING: Lineup = {
    "varlen_attention, unpaged": OnOwnInputs(
        _packed, as_is(lambda **arguments: CASES["varlen_attention"].op(**arguments)[0].transpose(0, 1))
    )
}
_EVEN: Lineup = {
    "FlashAttention-2": _one_token_by_sdpa(SDPBackend.FLASH_ATTENTION),
    "cuDNN": _one_token_by_sdpa(SDPBackend.CUDNN_ATTENTION),
}

LINEUPS: dict[str, Lineup] = {
    "cache_attention": _UNPAGED,
    **{f"cache_attention:1x70000-{format}": _QUANTIZED for format in FORMATS if format != "16-bit"},
    **{
        f"paged_attention:{workload}": _DECODING if workload.startswith("decode") else _PREFILLING
        for workload in CASES["paged_attention"].workloads
    },
    "paged_attention:decode-32x4096": _DECODING | _EVEN,
    "kv_cache_append": {"Inductor": under_inductor(_append)},
    "rope_cache_append": {"Inductor": under_inductor(_rope_append)},
    "rope_cache_attention": {"two ops": as_is(_in_two_ops)},
}
