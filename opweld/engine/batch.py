"""A step as tensors: its sequences' tokens end to end, padded to a bucket, and sent to the device in one copy."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.engine import expansion
from opweld.engine.layout import Layout
from opweld.engine.scheduler import Step
from opweld.graph_passes.repeats.sizes import resident

# torch would compile again for a size of 1.
_LEAST = 2
_LARGEST_UNIT = 256
# Logits for one sequence in so many tokens cost little beside the step.
_TOKENS_PER_SEQUENCE = 64
_ALIGNMENT = 4
# Each width of the block table has CUDA graphs of its own, and a narrower one would save next to nothing.
_LEAST_TABLE = 64


def to_device(values: "array[int] | bytearray", dtype: torch.dtype, device: torch.device) -> Tensor:
    return _staged(values, dtype, device).to(device, non_blocking=True, copy=True)


def _staged(values: "array[int] | bytearray", dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from pageable memory could wait for the step that is running."""
    tensor = torch.frombuffer(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


@dataclass(eq=False, init=False)
class GroupInputs:
    slots: Tensor
    """Where each token's key goes, counted through all pages, or -1."""
    page_offsets: Tensor
    table: Tensor
    """For an indexer: each sequence's pages as a row. What follows the last is never read."""


class Batch:
    """Its tensors are those of the step that was loaded last. A bucket's always have the same addresses."""

    tokens: Tensor
    """-1 - n stands for `sampled[n]`."""
    positions: Tensor
    cu_seqlens: Tensor
    lengths: Tensor
    last_rows: Tensor
    state_slots: Tensor
    pages: Tensor
    logits: Tensor
    key: tuple[int, ...]
    """Steps with the same one launch the same kernels."""
    _extent: Tensor
    """Empty. Its sizes are the keys and the prefix's pages to expand, since numbers would not stay dynamic."""
    owners: Tensor
    """For an indexer: each token's sequence."""
    ranks: Tensor
    """For an indexer: [1, n], counting from 0 to beyond the step's tokens and every sequence's."""

    def __init__(self, layout: Layout, page_size: int, max_sequences: int) -> None:
        self.groups = [GroupInputs() for _ in layout.groups]
        rows, device = power_of_two_above(max_sequences, least=_LEAST), layout.device
        self.sampled = resident(torch.zeros(rows, dtype=torch.int64, device=device))
        self._logits = torch.empty(rows, layout.vocabulary, dtype=layout.logits_dtype, device=device)
        self._buffer = torch.empty(1 << 20, dtype=torch.int32, device=device)
        self._page_size, self._latents, self.has_indexer = page_size, layout.latents, layout.has_indexer
        self._extents: dict[tuple[int, ...], Tensor] = {}
        self._ranks: dict[int, Tensor] = {}
        self._views: dict[tuple[int, ...], list[Tensor]] = {}

    @property
    def expansion(self) -> tuple[int, int]:
        return self._extent.size(1) - _LEAST, self._extent.size(2) - _LEAST

    def bucket(self, tokens: int, sequences: int) -> tuple[int, int]:
        """The padded sizes. There are more tokens than sequences just if the step prefills, which the ops go by."""
        if tokens <= 8:
            padded = power_of_two_above(tokens, least=_LEAST)
        else:
            unit = min(max(power_of_two_above(tokens) // 16, 8), _LARGEST_UNIT)
            padded = ceil_div(tokens, unit) * unit
        if tokens == sequences:
            return padded, padded
        padded = max(padded, 2 * _LEAST)
        rows = power_of_two_above(max(sequences, padded // _TOKENS_PER_SEQUENCE), least=_LEAST)
        return padded, min(rows, len(self._logits), padded - 1)

    def load(self, step: Step, sizes: tuple[int, int]) -> bool:
        """Returns whether the tensors of every bucket have moved."""
        self.key = sizes
        sections = self._sections(step, *sizes, pages=self._plan_expansion(step, *sizes))
        shape: tuple[int, ...] = sizes
        if self.has_indexer:
            shape = (*sizes, self._plan_indexing(step, sizes[0]))
            sections[:0] = self._indexing_sections(step, *shape)
        packed, bounds = array("i"), []
        for section in sections:
            bounds.append((len(packed), len(packed) + len(section)))
            packed += section + array("i", [0]) * (-len(section) % _ALIGNMENT)
        if moves := len(packed) + _LEAST > len(self._buffer):
            self._buffer, self._views = self._buffer.new_empty(2 * len(packed)), {}
        self._buffer[: len(packed)].copy_(_staged(packed, torch.int32, self._buffer.device), non_blocking=True)
        if not (views := self._views.get(shape)):
            bounds[-1] = (bounds[-1][0], len(self._buffer))
            parts = [self._buffer[start:end] for start, end in bounds]
            count = len(self.groups) if self.has_indexer else 0
            views = [resident(part.view(shape[1:]).detach(), (0, 1)) for part in parts[:count]]
            views += [resident(part.detach()) for part in parts[count:]]
            views = self._views[shape] = [*views, resident(self._logits[: sizes[1]].detach())]
        if self.has_indexer:
            for group, table in zip(self.groups, views, strict=False):
                group.table = table
            self.owners, *views = views[len(self.groups) :]
        self.tokens, self.positions, self.cu_seqlens, self.lengths, *views = views
        self.last_rows, self.state_slots, *views, self.pages, self.logits = views
        for group, slots, page_offsets in zip(self.groups, views[::2], views[1::2], strict=True):
            group.slots, group.page_offsets = slots, page_offsets
        return moves

    def _plan_expansion(self, step: Step, tokens: int, sequences: int) -> "array[int]":
        """Returns the pages that the step's list must start with."""
        if not self._latents:
            return array("i")
        group, latents = self._latents
        least = expansion.least_readers(latents.num_heads)
        prefix = expansion.shared_prefix(step.chunks, group, self._page_size, least)
        room = expansion.room_for_prompts(step.chunks, tokens, least) if tokens > sequences else 0
        self._extent = self._sized(room + _LEAST, len(prefix) + _LEAST)
        return prefix

    def _plan_indexing(self, step: Step, tokens: int) -> int:
        """Returns the width of the block tables."""
        longest = max((chunk.end for chunk in step.chunks), default=0)
        width = power_of_two_above(ceil_div(longest, self._page_size), least=_LEAST_TABLE)
        if (count := 2 * power_of_two_above(max(width * self._page_size, tokens))) not in self._ranks:
            self._ranks[count] = resident(torch.arange(count, device=self._buffer.device)[None].clone(), [1])
        self.ranks, self.key = self._ranks[count], (*self.key, width)
        return width

    def _indexing_sections(self, step: Step, tokens: int, sequences: int, width: int) -> list["array[int]"]:
        """Each group's block table and the tokens' owners, which all layers then read."""
        tables, owners = [_padded((), sequences * width, 0) for _ in self.groups], array("i")
        for row, (sequence, start, end, _, _) in enumerate(step.chunks):
            owners += array("i", [row]) * (end - start)
            for table, pages in zip(tables, sequence.pages, strict=True):
                used = pages[:width]
                table[row * width : row * width + len(used)] = used
        return [*tables, _padded(owners, tokens, 0)]

    def _sized(self, *sizes: int) -> Tensor:
        """An empty tensor that carries the sizes into the graph. They become part of the step's key."""
        if sizes not in self._extents:
            self._extents[sizes] = resident(self._buffer.new_empty(0, *sizes), range(1, len(sizes) + 1))
        self.key = (*self.key, *sizes)
        return self._extents[sizes]

    def _sections(self, step: Step, tokens: int, sequences: int, pages: "array[int]") -> list["array[int]"]:
        """Most chunks are one token, and those take the shortest way."""
        ids, positions, ends = list[int](), list[int](), []
        for sequence, start, end, source, _ in step.chunks:
            if source is None:
                ids += sequence.request.tokens[start:end]
                positions += range(start, end)
            else:
                ids.append(-1 - source)
                positions.append(start)
            ends.append(len(ids))
        sections = [
            _padded(ids, tokens, 0),
            _padded(positions, tokens, 0),
            _padded([0, *ends], sequences + 1, len(ids)),
            _padded([chunk.end for chunk in step.chunks], sequences, 0),
            _padded([end - 1 for end in ends], sequences, 0),
            _padded([chunk.sequence.slot for chunk in step.chunks], sequences, -1),
        ]
        size = self._page_size
        for group in range(len(self.groups)):
            slots, offsets = list[int](), []
            for sequence, start, end, _, _ in step.chunks:
                offsets.append(offset := len(pages) - sequence.first_pages[group])
                pages += sequence.pages[group]
                if end - start == 1:
                    slots.append(pages[offset + start // size] * size + start % size)
                    continue
                for page in range(start // size, ceil_div(end, size)):
                    shift = (pages[offset + page] - page) * size
                    slots += range(shift + max(start, page * size), shift + min(end, (page + 1) * size))
            sections += _padded(slots, tokens, -1), _padded(offsets, sequences, 0)
        return [*sections, pages]


def _padded(values: Iterable[int], length: int, filler: int) -> "array[int]":
    filled = array("i", values)
    return filled + array("i", [filler]) * (length - len(filled))
