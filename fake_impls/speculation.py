"""Accepting the drafts of speculative decoding."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import FLOATS, INDICES, Checks, empty

MAX_DRAFTS = 15
MAX_VOCABULARY = 1 << 21


def accept_drafts(
    logits: Tensor, drafts: Tensor, uniforms: Tensor | None = None, draft_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Verify the drafts of speculative decoding, and choose one more token: greedily, or by rejection sampling.

    With p and q the softmaxes of `logits` and `draft_logits`, draft d at step i stands:

    - by default, if it is its row's argmax, of which ties go to the lower id. The next token is the next row's argmax.
    - with `uniforms`, if `uniforms[:, i] < p(d)`. The last uniform draws the next token from p without the refused
      draft.
    - with `draft_logits` too, if `uniforms[:, i] * q(d) < p(d)`. The next token is drawn from `max(p - q, 0)`.

    If all drafts stand, the next token comes from the last row of p. So with n = 0 the op chooses one token.
    `speculate` is the whole loop.

    Args:
        logits: [B, n + 1, V], after any temperature and filters, for n up to 15 and V up to 2^21. Row i judges
            `drafts[:, i]`. NaN counts as `-inf`, and a row of nothing else is uniform.
        drafts: [B, n]. One outside [0, V) is refused.
        uniforms: float32 [B, n + 1], in [0, 1).
        draft_logits: [B, n, V].

    Returns:
        `(tokens, accepted)`, both int64. `accepted`, [B], counts the drafts before the first refused one. `tokens`,
        [B, n + 1], holds those, then one more token, then zeros.
    """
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
