"""Launches steps on the device, and never waits for them."""

import contextlib
import dataclasses
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from opweld.engine import memory
from opweld.engine.batch import MAX_BUCKET, Batch, bucket
from opweld.engine.cache import PagedCache
from opweld.engine.memory import Limits, Sizes
from opweld.engine.program import Program
from opweld.engine.request import Request
from opweld.engine.sampler import Sampler
from opweld.engine.scheduler import Chunk, Step
from opweld.engine.tables import Sequence
from opweld.graph_passes.cudagraphs.fetching import fetch
from opweld.graph_passes.cudagraphs.stepping import unrecorded
from opweld.graph_passes.policy import FEW_ROWS

_PROBE_TOKENS = 4
# A size that is traced while it equals one of the model's may be taken for a constant.
_FEW_SIZES, _MANY_SIZES, _PAGES_AND_SLOTS = (29, 23), (67, 23), 10
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Runner:
    """Past the pages and slots that the scheduler has, it keeps those of one short sequence for `fingerprint`."""

    def __init__(self, program: Program, limits: Limits, sizes: Sizes, rows: int | None = None) -> None:
        layout, ends = program.layout, list(sizes.pools)
        self.sizes, self._limits = sizes, limits
        tokens = array("i", [token % layout.vocabulary for token in range(min(_PROBE_TOKENS, limits.page_size))])
        self._probe = Sequence(Request(tokens, len(tokens)), len(layout.groups))
        self._probe.slot = sizes.slots
        for group, pages in zip(layout.groups, self._probe.pages, strict=True):
            pages.append(ends[group.pool])
            ends[group.pool] += 1
        batch = Batch(layout, limits.page_size, rows or sizes.slots)
        self.cache = PagedCache(layout, batch, ends, limits.page_size, sizes.slots + 1)
        self._sampler = Sampler(layout, sizes.slots)
        self.use(program)

    @classmethod
    def filling_the_memory(cls, program: Program, limits: Limits) -> "Runner":
        """Runs the largest step first, which compiles it, and shows how much memory to leave."""
        device, largest = program.layout.device, (limits.max_tokens, limits.max_sequences)
        if largest not in program.activation_bytes and not program.is_observed:
            program.activation_bytes[largest] = _warm_up(program, limits)
        budget = int(memory.free_bytes(device) * limits.memory_fraction) - program.activation_bytes.get(largest, 0)
        return cls(program, limits, memory.plan(program.layout, limits, budget))

    def use(self, program: Program) -> None:
        """Its layout must be the same."""
        self.program, self._forward = program, program.bind(self.cache)

    def launch(self, step: Step) -> Callable[[], list[list[float]]]:
        """The result waits for each row's token and log-probability."""
        tokens, logprobs = self._sampler.sample(step, self.forward(step, bucket(step.tokens, len(step.chunks))))
        self.cache.batch.sampled[: len(tokens)] = tokens
        wait = fetch(torch.stack((tokens, logprobs), 1))  # float32 holds any token exactly.
        return lambda: wait().tolist()

    def forward(self, step: Step, sizes: tuple[int, int]) -> Tensor:
        self.cache.start_states(step)
        self.cache.batch.load(step, sizes)
        with contextlib.nullcontext() if self._limits.records and sizes[0] <= MAX_BUCKET else unrecorded():
            self._forward()
        return self.cache.batch.logits[: len(step.chunks)]

    def record_decode_steps(self) -> None:
        """Each is run twice on padding alone, since the first call of a size is not recorded."""
        if self._limits.records and self.cache.device.type == "cuda" and not self.program.is_observed:
            for sizes in sorted({bucket(rows, rows) for rows in range(1, min(self.sizes.slots, MAX_BUCKET) + 1)}):
                for _ in range(2):
                    self.forward(Step(), sizes)

    def fingerprint(self) -> Tensor:
        """Changes with the model, however that is done: a write through `.data` leaves no trace but in the values.

        A fixed prompt's logits show settings such as the active adapter, and sums show the weights that it misses.
        """
        count = len(self._probe.request.tokens)
        logits = self.forward(Step([Chunk(self._probe, 0, count)], [(self._probe, None)], count), bucket(count, 1))
        parts = [logits.flatten(), *map(_checksum, self.program.weights())]
        return torch.cat([part.to(logits.device).view(torch.uint8) for part in parts])


def _checksum(weight: Tensor) -> Tensor:
    """torch would first copy the weight to any other dtype."""
    if weight.is_floating_point() and weight.itemsize > 1:
        return weight.sum(dtype=torch.promote_types(weight.dtype, torch.float32))[None]
    return weight.view(integers := _INTEGERS[weight.itemsize]).sum(dtype=integers)[None]


def _warm_up(program: Program, limits: Limits) -> int:
    """The policy decides by the sizes that are compiled, so those should not depend on which requests come first."""
    layout, device = program.layout, program.layout.device
    few, many = _FEW_SIZES, _MANY_SIZES
    if device.type == "cuda":
        many = max(limits.max_tokens, many[0]), max(min(limits.max_sequences, limits.max_tokens - 1), many[1])
    sizes = Sizes([_PAGES_AND_SLOTS] * len(layout.pools), _PAGES_AND_SLOTS)
    runner = Runner(program, dataclasses.replace(limits, records=False), sizes, rows=many[1])
    runner.forward(Step(), few)
    if limits.max_tokens <= FEW_ROWS:
        return 0
    before = memory.free_bytes(device)
    runner.forward(Step(), many)
    return max(before - torch.cuda.mem_get_info(device)[0], 0) if device.type == "cuda" else 0
