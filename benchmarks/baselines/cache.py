"""Baselines for the cache ops. The references are none: they copy the whole cache, or wait for the host."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from opweld.benchmarks.baselines.attention import sdpa
from opweld.benchmarks.baselines.entrants import Lineup, OnOwnInputs, as_is, under_inductor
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


_UNPAGED: Lineup = {
    "FlashAttention-2": OnOwnInputs(_unpaged, sdpa(SDPBackend.FLASH_ATTENTION)),
    "cuDNN": OnOwnInputs(_unpaged, sdpa(SDPBackend.CUDNN_ATTENTION)),
}
_QUANTIZED = _UNPAGED | {"16-bit cache": OnOwnInputs(_in_16_bits, as_is(CASES["cache_attention"].op))}

LINEUPS: dict[str, Lineup] = {
    "cache_attention": _UNPAGED,
    **{f"cache_attention:1x70000-{format}": _QUANTIZED for format in FORMATS if format != "16-bit"},
    "kv_cache_append": {"Inductor": under_inductor(_append)},
    "rope_cache_append": {"Inductor": under_inductor(_rope_append)},
}
