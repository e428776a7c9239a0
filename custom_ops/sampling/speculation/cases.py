"""Test and benchmark cases of accepting drafts."""

from functools import partial

import torch

from opweld.custom_ops.runtime.case import Arguments, Draw, OpCase, normal
from opweld.custom_ops.sampling.speculation import ops

_QWEN_VOCABULARY = 248_320


def _sample(draw: Draw) -> Arguments:
    """The drafter's logits are near the target's, so that drafts are both accepted and refused."""
    batch, count, vocabulary = draw.choice((2, 3, 40), (1, 1, 600), (1, 5, 7), (2, 0, 257), (1, 2, 1), (0, 2, 8))
    logits = draw.floats((batch, count + 1, vocabulary), scale=4.0)
    draft_logits = draw.lay_out(logits[:, :count] + draw.floats((batch, count, vocabulary)))
    drafts = draft_logits.argmax(2).to(draw.choice(torch.int64, torch.int32))
    arguments = {"logits": logits, "drafts": draw.lay_out(drafts)}
    uniforms = draw.lay_out(torch.special.ndtr(draw.floats((batch, count + 1), torch.float32)))
    return arguments | draw.choice({"uniforms": uniforms, "draft_logits": draft_logits}, {"uniforms": uniforms}, {})


def _workload(samples: bool, device: torch.device) -> Arguments:
    logits = normal(device, 1, 4, _QWEN_VOCABULARY, scale=4.0)
    draft_logits = logits[:, :3] + normal(device, 1, 3, _QWEN_VOCABULARY)
    sampling = {"uniforms": torch.rand(1, 4, device=device), "draft_logits": draft_logits}
    return {"logits": logits, "drafts": draft_logits.argmax(2)} | (sampling if samples else {})


_WORKLOADS = {"3-drafts-greedy": partial(_workload, False), "3-drafts-sampling": partial(_workload, True)}
CASES = (OpCase.of(ops.accept_drafts, _sample, _WORKLOADS),)
