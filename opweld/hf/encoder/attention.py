"""Attention among packed tokens, which twins reach through transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from opweld import functional

NAME = "opweld_packed"

# Models pass on the keywords that they do not know. Any other tensor may be meant to change the scores.
_PASSED_ALONG = ("position_ids", "token_type_ids", "labels")


class Unfit(Exception):
    """The model does something that packed tokens cannot follow. The message is the reason."""


@dataclass(frozen=True)
class MaskRequest:
    """What the model gets in place of a mask, and hands to its layers."""

    window: int | None
    """How far a token sees to either side."""
    rule: Any
    """transformers' function of a batch, head, query and key index."""


@dataclass(frozen=True)
class Varlen:
    """Attention on the packed tokens as they lie."""

    cu_seqlens: Tensor
    window: int | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
        q, k, v = functional.autocast(q), functional.autocast(k), functional.autocast(v)
        reach = -1 if self.window is None else self.window
        noise = functional.dropout_of(q, k, dropout)
        out, _, _ = torch.ops.opweld.varlen_attention(
            q, k, v, self.cu_seqlens, scale=scale, window_left=reach, window_right=reach, **noise
        )
        return out.transpose(0, 1)


@dataclass(frozen=True)
class Grid:
    """SDPA under a mask, with the tokens put back in rows for it alone."""

    queries: Tensor
    """[rows, queries]: the packed token in each slot, or any token where there is none."""
    keys: Tensor
    """[rows, keys], likewise."""
    visible: Tensor
    slots: Tensor
    """Of each packed token, among the flattened queries."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
        # With fewer key heads, SDPA has no fused kernel for float32.
        k, v = (x if len(x) == len(q) else x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        q, k, v = _in_rows(q, self.queries), _in_rows(k, self.keys), _in_rows(v, self.keys)
        out = nn.functional.scaled_dot_product_attention(q, k, v, self.visible, dropout, scale=scale)
        return out.transpose(1, 2).flatten(0, 1)[self.slots]


def _in_rows(packed: Tensor, tokens: Tensor) -> Tensor:
    return packed.transpose(0, 1)[tokens].transpose(1, 2)


def request_mask(*, mask_function: Any, local_size: int | None = None, **others: Any) -> MaskRequest:
    return MaskRequest(local_size, mask_function)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, D] in, and [1, tokens, heads, D] out, with no weights."""
    if not isinstance(attention_mask, Varlen | Grid):
        raise Unfit(f"{type(module).__name__} does not attend under the padding mask")
    if query.shape[0] != 1 or key.shape[2] != query.shape[2]:
        raise Unfit(f"{type(module).__name__} regroups its tokens")
    for name, given in others.items():
        if (isinstance(given, Tensor) and name not in _PASSED_ALONG) or (name == "softcap" and given):
            raise Unfit(f"its attention takes {name}")
    return attention_mask.attend(query[0], key[0], value[0], dropout, scaling)[None], None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, request_mask)
