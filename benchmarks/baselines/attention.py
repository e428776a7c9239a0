"""Baselines for attention. The reference is none: it would hold every score in memory."""

import functools
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from opweld.benchmarks.baselines.entrants import OURS, Entrant, Function, Lineup, as_is, first_output
from opweld.custom_ops.attention.flash.cases import SHORT, SWEEP
from opweld.custom_ops.attention.flash.window import local_window
from opweld.custom_ops.runtime.case import Arguments


def sdpa(*backends: SDPBackend) -> Entrant:
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        dropout_p: float = 0.0,
        noise: Tensor | None = None,  # SDPA draws its own, so the results differ.
    ) -> Tensor:
        with sdpa_kernel(list(backends)):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, enable_gqa=True)

    return as_is(attend)


def _sequence_by_sequence(backend: SDPBackend) -> Entrant:
    """A call for each packed sequence, with the lengths known on the host."""

    def prepare(arguments: Arguments) -> Function:
        lengths, attend = arguments["cu_seqlens_q"].diff().tolist(), sdpa(backend)(arguments)

        def attend_to_each(q: Tensor, k: Tensor, v: Tensor, causal: bool, **_: Any) -> Tensor:
            sequences = zip(*(x[None].split(lengths, 2) for x in (q, k, v)), strict=True)
            return torch.cat([attend(*sequence, causal=causal) for sequence in sequences], 2)[0]

        return attend_to_each

    return prepare


def _ffpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from ffpa_attn import ffpa_attn_func

    return ffpa_attn_func(q, k, v)


def _flex(arguments: Arguments) -> Function:
    return torch.compile(functools.partial(_flex_attention, **_flex_settings(**arguments)), dynamic=False)


def _flex_settings(
    q: Tensor,
    k: Tensor,
    causal: bool = False,
    bottom_right: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    **_: Any,
) -> dict[str, Any]:
    q_len, k_len = q.shape[2], k.shape[2]
    min_diag, max_diag = local_window(q_len, k_len, causal, bottom_right, window_left, window_right)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        reached = key <= query + max_diag
        return reached if window_left < 0 else reached & (key >= query + min_diag)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    is_local = window_left >= 0 or max_diag < k_len
    block_mask = create_block_mask(visible, None, None, q_len, k_len, q.device) if is_local else None
    return {"block_mask": block_mask, "score_mod": capped if softcap else None}


def _flex_attention(
    q: Tensor, k: Tensor, v: Tensor, block_mask: Any, score_mod: Any, sinks: Tensor | None = None, **settings: Any
) -> Tensor:
    attend: Function = functools.partial(
        flex_attention, q, k, v, score_mod, block_mask, settings.get("scale"), enable_gqa=True
    )
    if sinks is None:
        return attend()
    out, extras = attend(return_aux=AuxRequest(lse=True))
    return (out * torch.sigmoid(extras.lse - sinks[:, None])[..., None]).to(out.dtype)


# Given a mask and no summary, the op summarises the mask in every call. A model would do so once for all layers.
_OURS = as_is(first_output(torch.ops.opweld.flash_attention))
_ANY_BAND: Lineup = {OURS: _OURS, "FlexAttention": _flex}
_PLAIN: Lineup = _ANY_BAND | {
    "FlashAttention-2": sdpa(SDPBackend.FLASH_ATTENTION),
    "cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION),
}
# SDPA chooses as it does by default, except that it may not fall back on holding every score in memory.
_ANY_FUSED_SDPA = sdpa(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_ONLY_SDPA: Lineup = {OURS: _OURS, "SDPA": _ANY_FUSED_SDPA}
_ONLY_CUDNN: Lineup = {OURS: _OURS, "cuDNN": _PLAIN["cuDNN"]}
_FFPA: Lineup = {"ffpa-attn": as_is(_ffpa)} if importlib.util.find_spec("ffpa_attn") else {}

LINEUPS: dict[str, Lineup] = {
    "flash_attention": _ANY_BAND,
    "flash_attention:causal": _PLAIN,
    **{f"flash_attention:{workload}": _ONLY_CUDNN for workload in (*SWEEP, *SHORT)},
    "flash_attention:padded": _ONLY_SDPA,
    **{f"flash_attention:full-d{size}": _ONLY_SDPA | _FFPA for size in (512, 1024)},
    **{f"flash_attention:{workload}": _ONLY_SDPA for workload in ("dense-mask", "dropout", "padded-dropout", "bias")},
    "varlen_attention": {
        OURS: as_is(first_output(torch.ops.opweld.varlen_attention)),
        "FlashAttention-2": _sequence_by_sequence(SDPBackend.FLASH_ATTENTION),
        "cuDNN": _sequence_by_sequence(SDPBackend.CUDNN_ATTENTION),
    },
}
