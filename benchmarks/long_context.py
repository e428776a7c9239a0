"""What a long context costs `generate()` in time and memory: `python -m opweld.benchmarks.long_context [MODEL]`."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.benchmarks.harness.scripts import print_report
from opweld.benchmarks.harness.timing import synchronize
from opweld.benchmarks.reporting.table import format_seconds, markdown_table
from opweld.hf import accelerate
from opweld.hf.cache import StateLayer
from opweld.hf.models import prompt_length, random_tokens

FORMAT = "int8-group64"
PROMPTS = (1024, 70_000)
STEPS, ROUNDS = 256, 5
# A prefill's activations, and in some models its mask, grow with the tokens that it takes at once.
PREFILL_CHUNK = 8192


@dataclass(frozen=True)
class Cost:
    prompt: int
    seconds_per_token: float
    cache_bytes: int
    peak_bytes: int | None
    """On a GPU, with the weights."""


class _Stopwatch:
    """A logits processor that times the decode steps. It waits for the device only before and after them all."""

    def __init__(self, steps: int) -> None:
        self.steps, self.calls = steps, 0
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.calls in (0, self.steps):
            synchronize(scores.device)
            self.times.append(time.perf_counter())
        self.calls += 1
        return scores


def measure(model: Any, prompt: int, steps: int = STEPS, rounds: int = ROUNDS) -> Cost:
    """`model` is accelerated. It keeps its largest cache, so shorter prompts must come first."""
    tokens = random_tokens(model, 1, prompt_length(model.config, prompt, prompt, spare=steps + 1))
    settings: dict[str, Any] = {"max_new_tokens": steps + 1, "do_sample": False, "eos_token_id": None}
    settings |= {"attention_mask": torch.ones_like(tokens), "prefill_chunk_size": PREFILL_CHUNK}
    model.generate(tokens, **settings)  # compiles, and records the CUDA graph
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats(tokens.device)
    stopwatches = [_Stopwatch(steps) for _ in range(rounds)]
    for stopwatch in stopwatches:
        model.generate(tokens, **settings, logits_processor=[stopwatch])
    seconds = statistics.median(end - start for start, end in (stopwatch.times for stopwatch in stopwatches))
    _, cache = model._opweld_generation.spare
    held = [x for layer in cache.layers for x in (layer.states if isinstance(layer, StateLayer) else layer.tensors)]
    peak = torch.cuda.max_memory_allocated(tokens.device) if tokens.is_cuda else None
    return Cost(prompt, seconds / steps, sum(x.nbytes for x in held), peak)


def format_costs(costs: Sequence[Cost]) -> str:
    """The slowdown is from the first."""
    lines = [
        [
            f"{cost.prompt:,}",
            format_seconds(cost.seconds_per_token),
            f"{cost.seconds_per_token / costs[0].seconds_per_token:.2f}x",
            *("" if size is None else f"{size / 2**20:,.0f} MiB" for size in (cost.cache_bytes, cost.peak_bytes)),
        ]
        for cost in costs
    ]
    return markdown_table(["Prompt", "Time per token", "Slowdown", "Cache", "Peak memory"], lines)


def report(model: Any) -> str:
    accelerate(model, cache=FORMAT)
    return f"With the {FORMAT} cache:\n\n{format_costs([measure(model, prompt) for prompt in PROMPTS])}"


if __name__ == "__main__":
    print_report(__doc__, "qwen3.5-9b-4L", report)
