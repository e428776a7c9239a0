"""Draws a step's tokens, each by its request's settings."""

import functools
import itertools
import struct
from array import array
from typing import Any

import torch
from torch import Tensor

from opweld.engine.batch import to_device
from opweld.engine.layout import Layout
from opweld.engine.request import NO_PENALTIES, Request, Sampling
from opweld.engine.scheduler import Step

# A row is ten words: the seed's two, temperature, top-p, min-p, three penalties, top-k and the slot.
_ROW = struct.Struct("=q6f2i")
BYTES_PER_LOGIT = 8
"""Its count, and the op's scratch."""

_sample_tokens: Any = torch.ops.opweld.sample_tokens.default


def _row(given: Sampling, slot: int) -> bytes:
    return _ROW.pack(given.seed, given.temperature, given.top_p, given.min_p, *given.penalties, given.top_k, slot)


_UNUSED_ROW = _row(Sampling(), -1)


class Sampler:
    def __init__(self, layout: Layout, slots: int) -> None:
        self._shape, self._device = (slots, layout.vocabulary), layout.device
        self._rows: dict[int, bytes] = {}
        self._uploaded: list[bytes] = []
        self._settings: tuple[tuple[Tensor | None, ...], ...] = ()
        """The op's arguments before `offsets`, and those after."""

    @functools.cached_property
    def _counts(self) -> Tensor:
        """Allocated for the first request with a penalty."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def sample(self, step: Step, logits: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their log-probabilities. A request whose own processor raises is failed."""
        for sequence, _ in step.admitted:
            given, slot = sequence.request.sampling, -1
            if given.penalties != NO_PENALTIES:
                self._count(sequence.request, self._counts[slot := sequence.slot])
            self._rows[sequence.slot] = _row(given, slot)
        for row, chunk in enumerate(step.chunks):
            if chunk.sequence.request.process is not None and chunk.samples:
                logits = logits.float()
                self._process(chunk.sequence.request, logits[row : row + 1])
        rows = [self._rows[chunk.sequence.slot] if chunk.samples else _UNUSED_ROW for chunk in step.chunks]
        if rows != self._uploaded:  # Most steps have the rows of the last.
            self._uploaded, self._settings = rows, self._upload(rows)
        before, after = self._settings
        return _sample_tokens.direct(logits, *before, lengths[: len(rows)], *after)

    def warm_up(self, given: Sampling, dtype: torch.dtype) -> None:
        """Compiles the kernels for such requests, and for steps that draw nothing. A lone row has its own."""
        unused_slot = -1 if given.penalties == NO_PENALTIES else self._shape[0]
        for row, count in itertools.product({_UNUSED_ROW, _row(given, unused_slot)}, (1, 2)):
            logits = torch.zeros(count, self._shape[1], dtype=dtype, device=self._device)
            before, after = self._upload([row] * count)
            _sample_tokens.direct(logits, *before, logits.new_zeros(count, dtype=torch.int32), *after)

    def _upload(self, rows: list[bytes]) -> tuple[tuple[Tensor | None, ...], ...]:
        """The op skips a filter that no row has."""
        _, _, top_p, min_p, _, _, _, top_k, slots = zip(*map(_ROW.unpack, set(rows)), strict=True)
        words = to_device(bytearray().join(rows), torch.int32, self._device).view(len(rows), -1)
        floats = words.view(torch.float32)
        filters = (
            words[:, 8] if max(top_k) > 0 else None,
            floats[:, 3] if min(top_p) < 1 else None,
            floats[:, 4] if max(min_p) > 0 else None,
        )
        counts = (self._counts, words[:, 9], floats[:, 5:8]) if max(slots) >= 0 else (None, None, None)
        return (floats[:, 2], *filters, words.view(torch.int64)[:, 0]), counts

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
