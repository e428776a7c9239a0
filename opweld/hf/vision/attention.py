"""Attention within each image or window as one varlen call, which towers reach through transformers' interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opweld import functional
from opweld.graph_passes import capture, policy
from opweld.graph_passes.options import Options

NAME = "opweld_flash_varlen"
"""transformers takes any name with "flash" in it for an implementation that reads `cu_seqlens`."""
KIND = "attention"
REPLACES = ("sdpa", "eager", "opweld")

_ALTERATIONS = ("position_bias", "softcap", "s_aux", "sinks", "sliding_window", "output_attentions")


class Unfit(Exception):
    """A layer asks for more than plain attention within each sequence. The message is the reason."""


@dataclass(frozen=True)
class Sequences:
    """What a layer gets in place of its mask. Sequence i of the queries sees sequence i of the keys."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
        """[1, heads, tokens, D] in, and [1, tokens, heads, D] out."""
        q, k, v = functional.autocast(q[0]), functional.autocast(k[0]), functional.autocast(v[0])
        # A call with one tensor for two arguments is not replayed.
        of_keys = None if self.cu_seqlens_k is self.cu_seqlens_q else self.cu_seqlens_k.to(q.device)
        bounds = self.cu_seqlens_q.to(q.device), of_keys
        out, _, _ = torch.ops.opweld.varlen_attention(q, k, v, *bounds, scale, **functional.dropout_of(q, k, dropout))
        if torch.compiler.is_dynamo_compiling():
            _count()
        return out.transpose(0, 1)[None]

    def fits(self, query: Tensor, key: Tensor) -> bool:
        return query.size(0) == 1 and query.size(2) == key.size(2)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    sequences = attention_mask
    if sequences is None and others.get("cu_seq_lens_q") is not None:
        sequences = Sequences(others["cu_seq_lens_q"], others["cu_seq_lens_k"])
    if not isinstance(sequences, Sequences):
        raise Unfit("its attention has a mask of its own")
    if not sequences.fits(query, key):
        raise Unfit("its attention regroups its tokens")
    if getattr(module, "is_causal", True) if is_causal is None else is_causal:
        raise Unfit("its attention is causal")
    for name in _ALTERATIONS:
        if isinstance(others.get(name), Tensor) or others.get(name):
            raise Unfit(f"its attention takes {name}")
    return sequences.attend(query, key, value, dropout, scaling), None


def working_dtype(hidden: Tensor) -> torch.dtype:
    kind = hidden.device.type
    is_lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_lowered else hidden.dtype


def reason_against(options: Options, device: torch.device, dtype: torch.dtype) -> str | None:
    """One launch replaces one for each sequence, and no length is read on the host. That pays at every size."""
    if KIND in options.disabled:
        return policy.DISABLED
    if options.policy == "always":
        return None
    gains = dtype in policy.TENSOR_CORE_DTYPES
    return options.unfit_hardware(device) or (None if gains else "only float16 and bfloat16 attention gains")


@torch.compiler.assume_constant_result
def _count() -> None:
    capture.count(KIND)
