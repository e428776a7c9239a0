"""One entrant answering a load of requests: the engine, padded batches or transformers' continuous batching."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from opweld.benchmarks.harness import networks
from opweld.benchmarks.harness.loads import Entrant, Event, Load, Way
from opweld.benchmarks.harness.timing import profile_kernels, wall_seconds
from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.reporting.results import Machine, Measurement, Row
from opweld.hf import accelerate
from opweld.hf.batching.manager import Manager
from opweld.quantization.quantize import quantize

Requests = Sequence[tuple[list[int], int]]
Answer = Callable[[Requests, float], int]
"""Gives the number of tokens made, or raises `TimeoutError` once the clock is past its second argument."""

PADDED_BATCH = 64
_BLOCK = 256  # transformers' default, and the unit of `num_blocks`
_BATCH_TOKENS = 8192
_WARM_UP_TOKENS = 6
_WORKING_BYTES = {Way.ENGINE: 6 * 2**30, Way.GENERATE: 6 * 2**30, Way.TRANSFORMERS: 8 * 2**30}
_COMPILE_SECONDS = 60


@dataclass
class LoadTrial(Trial):
    model_name: str
    load: Load
    entrant: Entrant
    limit: float
    """Seconds of timing. A baseline's round is cut off there, and nobody starts a round that would end beyond."""

    def prepare(self) -> None:
        torch.manual_seed(0)
        model = networks.load(self.model_name, self.device)
        model.generation_config = GenerationConfig(pad_token_id=0, **self.entrant.settings)
        model.config.get_text_config().eos_token_id = None
        self._vocabulary, self._draws, self._spent = model.config.get_text_config().vocab_size, 0, 0.0
        start = self.host.clock()
        if self.entrant.in_fp8:
            accelerate(quantize(model, "fp8", activations="fp8"), cache="fp8")
        elif self.entrant.way is not Way.TRANSFORMERS:
            accelerate(model)
        self._manager = None if self.entrant.way is Way.GENERATE else _started(model, self.load, self.entrant)
        self._answer = _continuously(self._manager) if self._manager else _in_padded_batches(model, self.load)
        for requests in self._warm_ups():
            self._answer(requests, math.inf)
        self.row.measurements[0].compile_seconds = self.host.clock() - start
        gc.collect()  # What compiling has left would otherwise be collected in a round, for tenths of a second.

    def time_round(self) -> None:
        (measurement,) = self.row.measurements
        if measurement.samples and self._spent + measurement.samples[-1] * self.load.repeats > self.limit:
            return
        draws = [self._draw() for _ in range(self.load.repeats)]
        deadline = math.inf if measurement.ours else time.monotonic() + self.limit
        try:
            seconds = statistics.mean(self._seconds_for(requests, deadline) for requests in draws)
        except TimeoutError:
            if self._manager:
                self._manager.stop(hard_stop=True)
            if not measurement.samples:
                measurement.not_run = f"cut off after {self.limit:g} s"
            self._spent = math.inf
        else:
            measurement.samples.append(seconds)
            self._spent += seconds * self.load.repeats

    def profile(self) -> None:
        if self.row.measurements[0].ours:
            self.row.measurements[0].kernels = profile_kernels(
                lambda: self._answer(self._draw(), math.inf), self.device, self.host.alone
            )

    def _warm_ups(self) -> list[Requests]:
        """Twice, since a second shape compiles again, and a size of step is recorded in its second use."""
        # No answer ends before the last prompt has been read, so the engine takes the steps that it will be timed on.
        most = _WARM_UP_TOKENS + self.load.samples * sum(prompt for prompt, _ in self.load.lengths) // _BATCH_TOKENS
        first, second = ([(prompt, min(new, most)) for prompt, new in self._draw()] for _ in range(2))
        if self.entrant.way is Way.TRANSFORMERS:  # It compiles nothing, and even its prefill can be slow.
            return [first[:2]]
        return [first, second] if self.entrant.way is Way.ENGINE else [first[:PADDED_BATCH], second[-PADDED_BATCH:]]

    def _draw(self) -> Requests:
        self._draws += 1
        return self.load.draw(self._vocabulary, self._draws)

    def _seconds_for(self, requests: Requests, deadline: float) -> float:
        if self.load.streams and self._manager:
            return _seconds_to_first_token(self._manager, requests[0][0], deadline)
        return wall_seconds(lambda: self._answer_in_full(requests, deadline), 1, self.device)

    def _answer_in_full(self, requests: Requests, deadline: float) -> None:
        if (made := self._answer(requests, deadline)) != self.load.tokens_out:
            raise RuntimeError(f"it made {made} tokens, and not {self.load.tokens_out}")


def _blocks(load: Load) -> int:
    """Room for all requests at once. Left alone, a manager would take the memory that the other trials need."""
    return load.samples * sum(math.ceil((prompt + new) / _BLOCK) for prompt, new in load.lengths) + 8


def _started(model: Any, load: Load, entrant: Entrant) -> Any:
    config = ContinuousBatchingConfig(num_blocks=_blocks(load), allow_block_sharing=entrant.shares_prefixes)
    if entrant.way is Way.TRANSFORMERS:  # Its block holds one kind of layer, and its step would grow with free memory.
        config.num_blocks = _blocks(load) * len(set(getattr(model.config, "layer_types", None) or [None]))
        config.max_batch_tokens = min(_BATCH_TOKENS, _blocks(load) * _BLOCK)
    manager = model.init_continuous_batching(model.generation_config, continuous_batching_config=config)
    if entrant.way is Way.ENGINE and not isinstance(manager, Manager):
        raise RuntimeError("the engine cannot run this model")
    manager.warmup()
    manager.start()
    return manager


def _continuously(manager: Any) -> Answer:
    def answer(requests: Requests, deadline: float) -> int:
        for prompt, new in requests:
            manager.add_request(prompt, max_new_tokens=new)
        return sum(len(_next_output(manager, deadline).generated_tokens) for _ in requests)

    return answer


def _seconds_to_first_token(manager: Any, prompt: list[int], deadline: float) -> float:
    start = time.perf_counter()
    manager.add_request(prompt, max_new_tokens=_WARM_UP_TOKENS, streaming=True)
    output = _next_output(manager, deadline)
    seconds = time.perf_counter() - start
    while not output.is_finished():
        output = _next_output(manager, deadline)
    return seconds


def _next_output(manager: Any, deadline: float) -> Any:
    while time.monotonic() <= deadline:
        output = manager.get_result(timeout=0.1)
        if error := manager.background_thread_status.fatal_error or (output and output.error):
            raise RuntimeError(error)
        if output:
            return output
    raise TimeoutError


def _in_padded_batches(model: Any, load: Load) -> Answer:
    """In the order of arrival. A batch runs until its longest answer ends, and only the tokens asked for count."""
    capacity = sum(map(max, zip(*load.lengths, strict=True)))

    def answer(requests: Requests, deadline: float) -> int:
        made = 0
        for first in range(0, len(requests), PADDED_BATCH):
            if time.monotonic() > deadline:
                raise TimeoutError
            prompts, lengths = zip(*requests[first : first + PADDED_BATCH], strict=True)
            padded = pad_sequence([*map(torch.tensor, prompts)], True, -1, padding_side="left").to(model.device)
            inputs = {"input_ids": padded.clamp_min(0), "attention_mask": (padded >= 0).long()}
            sequences = model.generate(**inputs, max_new_tokens=max(lengths), max_cache_len=capacity)
            made += sum(min(length, sequences.shape[1] - padded.shape[1]) for length in lengths)
        return made

    return answer


def trials_of(event: Event, machine: Machine, device: torch.device, limit: float) -> list[Trial]:
    if networks.kind_of(event.model) is not networks.Kind.DECODER:
        raise ValueError(f"this needs a causal language model, and {event.model!r} is not one")
    outline = networks.load(event.model, torch.device("meta"))
    return [
        LoadTrial(
            Row("model", event.name, machine, [Measurement(entrant.name, entrant.way is Way.ENGINE)]),
            device,
            _memory_bytes(outline, event.load, entrant),
            event.model,
            event.load,
            entrant,
            limit,
            seconds=_COMPILE_SECONDS * (entrant.way is not Way.TRANSFORMERS),
        )
        for entrant in event.entrants
    ]


def _memory_bytes(outline: Any, load: Load, entrant: Entrant) -> int:
    config, requests, way = outline.config.get_text_config(), len(load.lengths) * load.samples, entrant.way
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head * (1 if entrant.in_fp8 else networks.DTYPE.itemsize)
    tokens = _blocks(load) * _BLOCK
    if way is Way.GENERATE:
        tokens = min(requests, PADDED_BATCH) * sum(map(max, zip(*load.lengths, strict=True)))
    working = _WORKING_BYTES[way] if requests > 1 else _WORKING_BYTES[way] // 2
    return sum(parameter.nbytes for parameter in outline.parameters()) + tokens * token_bytes + working
