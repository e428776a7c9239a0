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

# A row is twelve words: the seed's two, temperature, top-p, min-p, three penalties, top-k, the slot, the offset and
# one of padding.
_SETTINGS, _OFFSET = struct.Struct("=q6f2i"), struct.Struct("=i4x")
_UNUSED_ROW = _SETTINGS.pack(0, 0, 1, 0, *NO_PENALTIES, 0, -1)
BYTES_PER_LOGIT = 8
"""Its count, and the op's scratch."""


class Sampler:
    def __init__(self, layout: Layout, slots: int) -> None:
        self._shape, self._device = (slots, layout.vocabulary), layout.device
        self._rows: dict[int, bytes] = {}
        self._needs: dict[int, tuple[bool, ...]] = {}
        """By slot: whether it has top-k, top-p, min-p and penalties. The op skips what no row has."""

    @functools.cached_property
    def _counts(self) -> Tensor:
        """Allocated for the first request with a penalty."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def sample(self, step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their log-probabilities. A request whose own processor raises is failed."""
        for sequence, _ in step.admitted:
            given, slot = sequence.request.sampling, -1
            if given.penalties != NO_PENALTIES:
                self._count(sequence.request, self._counts[slot := sequence.slot])
            numbers = (given.temperature, given.top_p, given.min_p, *given.penalties)
            self._rows[sequence.slot] = _SETTINGS.pack(given.seed, *numbers, given.top_k, slot)
            self._needs[sequence.slot] = (given.top_k > 0, given.top_p < 1, given.min_p > 0, slot >= 0)
        rows = bytearray()
        needs: set[tuple[bool, ...]] = {(False,) * 4}
        for row, (sequence, _, end, _, samples) in enumerate(step.chunks):
            request = sequence.request
            rows += self._rows[sequence.slot] if samples else _UNUSED_ROW
            rows += _OFFSET.pack(max(end - request.prompt_length, 0))
            needs.add(self._needs[sequence.slot])
            if request.process is not None and samples:
                logits = logits.float()
                self._process(request, logits[row : row + 1])
        top_k, top_p, min_p, penalties = map(any, zip(*needs, strict=True))
        words = to_device(rows, torch.int32, self._device).view(len(step.chunks), -1)
        floats = words.view(torch.float32)
        filters = (words[:, 8] if top_k else None, floats[:, 3] if top_p else None, floats[:, 4] if min_p else None)
        counts = (self._counts, words[:, 9], floats[:, 5:8]) if penalties else (None, None, None)
        seeds = words.view(torch.int64)[:, 0]
        return torch.ops.opweld.sample_tokens(logits, floats[:, 2], *filters, seeds, words[:, 10], *counts)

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
