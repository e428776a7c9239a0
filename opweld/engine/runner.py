"""Launches steps on the device, and never waits for them."""

from array import array
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from opweld.engine import memory
from opweld.engine.batch import Batch
from opweld.engine.cache import PagedCache
from opweld.engine.checksums import Checksums
from opweld.engine.memory import Limits, Sizes
from opweld.engine.program import Program
from opweld.engine.replays import Replays
from opweld.engine.request import Request, Sampling
from opweld.engine.sampler import Sampler
from opweld.engine.scheduler import Chunk, Step
from opweld.engine.tables import Sequence
from opweld.graph_passes.cudagraphs.fetching import fetch
from opweld.graph_passes.cudagraphs.stepping import unrecorded
from opweld.graph_passes.cudagraphs.stream_capture import CudaGraph
from opweld.graph_passes.policy import FEW_ROWS

_PROBE_TOKENS = 4
# A size that is traced while it equals one of the model's may be taken for a constant.
_FEW_SIZES, _MANY_SIZES, _PAGES_AND_SLOTS = (29, 23), (67, 23), 10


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
        self._records = self._limits.records and self.cache.device.type == "cuda" and not program.is_observed
        self._checksums = Checksums(self.cache.device, self._records)
        self._replays = Replays(self._forward, self.cache.batch)
        self._presumed: tuple[Step, CudaGraph | None] | None = None

    def expect_changes(self) -> None:
        """The next step of each size checks Dynamo's guards. Later ones do not."""
        self._replays.trusted.clear()

    def presume(self, step: Step) -> None:
        """Sets the device going before the model has been examined. `launch` then computes the step again if need be.

        So it must start every sequence, and none may have a state that it would advance twice.
        """
        self._load(step, self._bucket(step.tokens, len(step.chunks)))
        self._presumed = step, self._replays.presume(self.cache.batch.key)

    def launch(self, step: Step) -> Callable[[], list[list[float]]]:
        """The result waits for each row's token and log-probability."""
        logits = self.forward(step, self._bucket(step.tokens, len(step.chunks)))
        tokens, logprobs = self._sampler.sample(step, logits, self.cache.batch.lengths)
        self.cache.batch.sampled[: len(tokens)] = tokens
        wait = fetch(torch.stack((tokens, logprobs), 1))  # float32 holds any token exactly.
        return lambda: wait().tolist()

    def forward(self, step: Step, sizes: tuple[int, int]) -> Tensor:
        (loaded, graph), self._presumed = self._presumed or (None, None), None
        if loaded is not step:
            self._load(step, sizes)
        if self._limits.records:
            self._replays.run(self.cache.batch.key, graph if loaded is step else None)
        else:
            with unrecorded():
                self._forward()
        return self.cache.batch.logits[: len(step.chunks)]

    def record(self, steps: Iterable[tuple[int, int]]) -> None:
        """Each is run twice on padding alone, since the first call of a size is not recorded."""
        if self._records:
            for sizes in sorted({self._bucket(*step) for step in steps}, reverse=True):
                for _ in range(2):
                    self.forward(Step(), sizes)

    def record_common_steps(self, sampling: Sampling) -> None:
        """Those that only decode, and those that are full. Others are run once, which compiles their kernels."""
        self.program.takes_one_token = self._records
        most, counts = self._limits.max_tokens, range(1, self.sizes.slots + 1)
        self.record((tokens, rows) for rows in counts for tokens in (rows, most))
        if self._records:
            self._sampler.warm_up(sampling, self.program.layout.logits_dtype)
            # A delta net's kernels also go by the number of sequences.
            sequences = [1 << power for power in range(self.sizes.slots.bit_length() + 1 if self.cache.states else 1)]
            others = {self._bucket(tokens, rows) for rows in sequences for tokens in range(rows + 1, most)}
            with unrecorded():
                for sizes in sorted(others, reverse=True):
                    self.forward(Step(), sizes)

    def fingerprint(self) -> Tensor:
        """Changes with the model, however that is done: a write through `.data` leaves no trace but in the values.

        A fixed prompt's logits show settings such as the active adapter, and sums show the weights that it misses.
        """
        count = len(self._probe.request.tokens)
        step = Step([Chunk(self._probe, 0, count)], [(self._probe, None)], count)
        logits = self.forward(step, self._bucket(count, 1))
        return torch.cat([logits.flatten().view(torch.uint8), self._checksums(self.program.weights())])

    def _load(self, step: Step, sizes: tuple[int, int]) -> None:
        self.cache.start_states(step)
        if self.cache.batch.load(step, sizes):
            self._replays = Replays(self._forward, self.cache.batch)

    def _bucket(self, tokens: int, sequences: int) -> tuple[int, int]:
        # A delta net takes another path for a single token, which knows nothing of slots.
        if tokens == 1 and self.program.takes_one_token and not self.cache.states:
            return 1, 1
        return self.cache.batch.bucket(tokens, sequences)


def _warm_up(program: Program, limits: Limits) -> int:
    """The policy decides by the sizes that are compiled, so those should not depend on which requests come first."""
    layout, device = program.layout, program.layout.device
    few, many = _FEW_SIZES, _MANY_SIZES
    if device.type == "cuda":
        many = max(limits.max_tokens, many[0]), max(min(limits.max_sequences, limits.max_tokens - 1), many[1])
    sizes = Sizes([_PAGES_AND_SLOTS] * len(layout.pools), _PAGES_AND_SLOTS)
    runner = Runner(program, limits, sizes, rows=many[1])
    with unrecorded():
        runner.forward(Step(), few)
        if limits.max_tokens <= FEW_ROWS:
            return 0
        if device.type != "cuda":
            runner.forward(Step(), many)
            return 0
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(device)  # The device's own count would include other processes.
        runner.forward(Step(), many)
    needed = max(torch.cuda.memory_reserved(device) - before, 0)
    # The recordings share their memory, but a larger step could not use the blocks of a smaller one before it.
    runner.record([many])
    return needed
