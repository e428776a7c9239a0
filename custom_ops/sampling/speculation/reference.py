"""Accepting drafts in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype


def accept_drafts(
    logits: Tensor, drafts: Tensor, uniforms: Tensor | None = None, draft_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Row i of the logits judges draft i. The last uniform draws the token after the accepted drafts."""
    draft_ids = F.pad(drafts.long(), (0, 1), value=-1)
    if uniforms is None:
        choices = _finite(logits).argmax(2)
        accepts = choices == draft_ids
    else:
        p = _finite(logits).softmax(2)
        one_hot = draft_ids[..., None] == torch.arange(p.shape[2], device=p.device)
        q = one_hot.to(p.dtype) if draft_logits is None else F.pad(_finite(draft_logits).softmax(2), (0, 0, 0, 1))
        accepts = uniforms * (q * one_hot).sum(2) < (p * one_hot).sum(2)
        residual = (p - q).clamp(min=0)
        choices = _draw(residual.where(residual.any(2, keepdim=True), p), uniforms[:, -1, None, None])
    accepted = accepts.cumprod(1).sum(1, keepdim=True)
    rows = torch.arange(logits.shape[1], device=logits.device)
    return draft_ids * (rows < accepted) + choices * (rows == accepted), accepted[:, 0]


def _finite(logits: Tensor) -> Tensor:
    """NaN counts as -inf. A row that holds nothing else becomes uniform."""
    dtype = accumulator_dtype(logits)
    return logits.to(dtype).nan_to_num(nan=torch.finfo(dtype).min)


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first token at which the running sum passes its share of the total, or else the last with any weight."""
    ids, possible = torch.arange(weights.shape[2], device=weights.device), weights > 0
    passed = possible & (weights.cumsum(2, dtype=torch.float64) > uniform * weights.sum(2, keepdim=True))
    return ids.where(passed, (ids * possible).amax(2, keepdim=True)).amin(2)
