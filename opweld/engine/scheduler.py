"""Which tokens the next step computes: first come, first served, with prompts cut into chunks.

It runs a step ahead of the tokens, and knows only how many are to come. The device runs the steps in order, so a page
or a slot can be given away as soon as no later step needs it.
"""

import bisect
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opweld.engine.request import Request
from opweld.engine.tables import PageTables, Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    source: int | None = None
    """The row of the step before that draws its one token, if the host has not read that yet."""
    samples: bool = False


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[tuple[Sequence, int | None]] = field(default_factory=list)
    """Each with the slot that its states are copied from, or None for zeros."""
    tokens: int = 0


class Scheduler:
    def __init__(
        self,
        tables: PageTables,
        max_tokens: int,
        max_sequences: int,
        has_states: bool = False,
        shares_prefixes: bool = True,
        before_sharing: Callable[[], None] = lambda: None,
    ) -> None:
        """`before_sharing` is called when a prefix has been found, and may have it forgotten."""
        self.tables, self.max_tokens = tables, max_tokens
        self.running: dict[Request, Sequence] = {}
        self.waiting: OrderedDict[Request, Sequence] = OrderedDict()
        self._slots = list(reversed(range(min(max_sequences, max_tokens))))
        self._has_states, self._shares, self._before_sharing = has_states, shares_prefixes, before_sharing
        # The last token is drawn, and never stored.
        self.max_length = bisect.bisect(range(1 << 30), False, key=lambda length: not tables.fits_alone(length))

    def add(self, request: Request) -> None:
        """One that could never end is failed."""
        if request.takes_what_fits:
            request.max_length = max(min(request.max_length, self.max_length), len(request.tokens) + 1)
        if request.max_length > self.max_length:
            request.fail(
                f"its prompt of {request.prompt_length:,} tokens and {request.max_length - request.prompt_length:,} new"
                f" ones can never fit, since the cache holds a sequence of at most {self.max_length:,}"
            )
        else:
            self.waiting[request] = Sequence(request, len(self.tables.groups))

    def starts_afresh(self, request: Request) -> bool:
        """Whether it would run alone, and from its first token."""
        if self.running or self.waiting or request.max_length > self.max_length:
            return False
        return not self.tables.longest_prefix(Sequence(request, len(self.tables.groups)))

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if sequence := self.running.pop(request, None):
            self.tables.release(sequence)
            self._slots.append(sequence.slot)

    def forget_prefixes(self) -> None:
        for pool in self.tables.pools:
            pool.forget()
        for sequence in self.running.values():  # Their later pages are computed from the earlier ones.
            sequence.published = None

    def schedule(self) -> Step:
        """The tokens of all steps but the last must have been read."""
        step = Step()
        for request in [request for request, sequence in self.running.items() if sequence.length >= request.max_length]:
            self.remove(request)
        # Only the youngest sequence can be within its prompt, so it takes the tokens that the others leave.
        is_open = True
        for sequence in list(self.running.values()):
            if self._decode(step, sequence):
                continue
            while sequence.request in self.running and not self._advance(step, sequence):
                self._preempt_the_youngest()
                is_open = False
        donors = self._donors(step) if self._has_states and self.waiting else None
        while is_open and self.waiting and self._slots and step.tokens < self.max_tokens:
            is_open = (not step.chunks or step.chunks[-1].samples) and self._admit(step, donors)
        return step

    def _decode(self, step: Step, sequence: Sequence) -> bool:
        """Nearly every chunk is the token that the last step draws, within a page. It needs no more than this."""
        start = sequence.computed
        if not (sequence.pending and start % self.tables.page_size):
            return False
        row, sequence.row = sequence.row, len(step.chunks)
        step.chunks.append(Chunk(sequence, start, start + 1, row, True))
        step.tokens += 1
        sequence.computed, sequence.pending = start + 1, sequence.pending + 1
        return True

    def _advance(self, step: Step, sequence: Sequence) -> bool:
        start, length = sequence.computed, sequence.length
        count = length - start
        if count > 1:
            count = min(self._next_stop(sequence) - start, self.max_tokens - step.tokens)
        if not (count := self.tables.extend(sequence, count)):
            return False
        sequence.computed += count
        self.tables.publish(sequence)
        samples = sequence.computed == length
        step.chunks.append(Chunk(sequence, start, start + count, sequence.row if sequence.pending else None, samples))
        step.tokens += count
        sequence.row = len(step.chunks) - 1
        sequence.pending += samples
        return True

    def _preempt_the_youngest(self) -> None:
        """It keeps its tokens, and computes again those whose pages have been reused."""
        request, sequence = next(reversed(self.running.items()))
        self.remove(request)
        self.waiting[request] = sequence
        self.waiting.move_to_end(request, last=False)

    def _admit(self, step: Step, donors: dict[bytes, int] | None) -> bool:
        tables, sequence = self.tables, next(iter(self.waiting.values()))
        prefix = tables.longest_prefix(sequence, donors) if self._shares else 0
        if prefix:
            self._before_sharing()
            prefix = tables.longest_prefix(sequence, donors)
        # Without a page to spare for each of the others, it would soon be preempted.
        if self.running and not tables.has_room(sequence, prefix, self.max_tokens, spare=len(self.running)):
            return False
        request = sequence.request
        self.running[request] = self.waiting.pop(request)
        tables.start(sequence, prefix)
        sequence.slot, sequence.published = self._slots.pop(), prefix if self._shares else None
        request.started = request.started or time.perf_counter()
        step.admitted.append((sequence, donors[tables.key(sequence, prefix)] if prefix and donors else None))
        return self._advance(step, sequence)

    def _donors(self, step: Step) -> dict[bytes, int]:
        """A state has no past, so a prefix can be shared only with a sequence that stands at its end."""
        size = self.tables.page_size
        at_ends = (
            chunk for chunk in step.chunks if chunk.start and not chunk.start % size and chunk.sequence.published
        )
        return {self.tables.key(chunk.sequence, chunk.start // size): chunk.sequence.slot for chunk in at_ends}

    def _next_stop(self, sequence: Sequence) -> int:
        """With states, a prompt pauses where the next one parts from it, to be its donor."""
        if not (self._has_states and self.waiting and sequence.published is not None):
            return sequence.length
        tables, follower = self.tables, next(iter(self.waiting.values()))
        most = min(tables.shareable_pages(sequence), tables.shareable_pages(follower))
        common = bisect.bisect(
            range(1, most + 1), False, key=lambda n: tables.key(sequence, n) != tables.key(follower, n)
        )
        return stop if (stop := common * tables.page_size) > sequence.computed else sequence.length
