"""Accepting the drafts of speculative decoding."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, empty

MAX_DRAFTS = 15
MAX_VOCABULARY = 1 << 21


def accept_drafts(
    logits: Tensor, drafts: Tensor, uniforms: Tensor | None = None, draft_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The accepted drafts and one more token, and how many were accepted: greedily, or sampling by `uniforms`."""
    checks = Checks("accept_drafts", logits.device)
    checks.tensor("logits", logits, FLOATS, ("batch", "drafts + 1", "vocabulary"))
    batch, rows, vocabulary = logits.shape
    checks.between("the number of logits' rows", rows, 1, MAX_DRAFTS + 1)
    checks.between("the vocabulary", vocabulary, 1, MAX_VOCABULARY)
    checks.tensor("drafts", drafts, INDICES, (batch, rows - 1))
    checks.tensor("uniforms", uniforms, (torch.float32, torch.float64), (batch, rows))
    checks.tensor("draft_logits", draft_logits, FLOATS, (batch, rows - 1, vocabulary))
    if draft_logits is not None and uniforms is None:
        raise checks.refuse("uniforms", None, "given with draft_logits, which only sampling reads")
    return empty(logits, (batch, rows), torch.int64), empty(logits, (batch,), torch.int64)
