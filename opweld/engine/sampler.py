"""Draws a step's tokens, each by its request's settings."""

import functools
import struct
from array import array

import torch
from torch import Tensor

from opweld.engine.batch import to_device
from opweld.engine.layout import Layout
from opweld.engine.request import NO_PENALTIES, Request
from opweld.engine.scheduler import Step

# The seed, temperature, top-p, min-p, three penalties and top-k; then the offset, the slot and a word of padding.
_SETTINGS, _PLACE = struct.Struct("=q6fi"), struct.Struct("=2i4x")
_UNUSED_ROW = _SETTINGS.pack(0, 0, 1, 0, *NO_PENALTIES, 0) + _PLACE.pack(0, -1)
COUNT_BYTES = torch.int32.itemsize


class Sampler:
    def __init__(self, layout: Layout, slots: int) -> None:
        self._shape, self._device = (slots, layout.vocabulary), layout.device

    @functools.cached_property
    def _counts(self) -> Tensor:
        """Allocated for the first request with a penalty."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def sample(self, step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their log-probabilities. A request whose own processor raises is failed."""
        for sequence, _ in step.admitted:
            if sequence.request.sampling.penalties != NO_PENALTIES:
                self._count(sequence.request, self._counts[sequence.slot])
        rows, top_k, top_p, min_p, penalties = bytearray(), False, False, False, False
        for row, (sequence, _, end, _, samples) in enumerate(step.chunks):
            if not samples:
                rows += _UNUSED_ROW
                continue
            request, given = sequence.request, sequence.request.sampling
            slot = -1 if given.penalties == NO_PENALTIES else sequence.slot
            rows += _SETTINGS.pack(
                given.seed, given.temperature, given.top_p, given.min_p, *given.penalties, given.top_k
            )
            rows += _PLACE.pack(end - request.prompt_length, slot)
            top_k, top_p, min_p = top_k or given.top_k > 0, top_p or given.top_p < 1, min_p or given.min_p > 0
            penalties |= slot >= 0
            if request.process is not None:
                logits = logits.float()
                self._process(request, logits[row : row + 1])
        words = to_device(rows, torch.int32, self._device).view(len(step.chunks), -1)
        floats = words.view(torch.float32)
        filters = (words[:, 8] if top_k else None, floats[:, 3] if top_p else None, floats[:, 4] if min_p else None)
        counts = (self._counts, words[:, 10], floats[:, 5:8]) if penalties else (None, None, None)
        seeds = words.view(torch.int64)[:, 0]
        return torch.ops.opweld.sample_tokens(logits, floats[:, 2], *filters, seeds, words[:, 9], *counts)

    def _count(self, request: Request, counts: Tensor) -> None:
        # A model may read tokens that it cannot write.
        parts = (request.tokens[: request.prompt_length], request.tokens[request.prompt_length :])
        marks = array("i", [token for token in set(parts[0]) if token < len(counts)]) + parts[1] * 2
        counts.zero_()
        if marks:
            tokens = to_device(marks, torch.int32, self._device)
            counts.index_add_(0, tokens, torch.ones_like(tokens))

    def _process(self, request: Request, logits: Tensor) -> None:
        assert request.process
        tokens = to_device(request.tokens, torch.int32, self._device)
        try:
            logits.copy_(request.process(tokens[None].long(), logits.clone()))
        except Exception as error:
            request.fail(f"its logits processor raised {error!r}")
