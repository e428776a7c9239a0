"""What a compiled prefill costs as the prompt grows: `python -m opweld.benchmarks.prefill_memory [MODEL]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opweld.benchmarks.harness.scripts import print_report
from opweld.benchmarks.harness.timing import wall_seconds
from opweld.benchmarks.reporting.table import format_seconds, markdown_table
from opweld.graph_passes.backend import backend
from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.hf.models import prefill_arguments, prompt_length, random_tokens

PROMPTS = (4096, 8192, 16384, 32768)
CALLS = 3


@dataclass(frozen=True)
class Cost:
    prompt: int
    seconds: float
    peak_bytes: int | None
    """On a GPU, above the weights."""


@torch.no_grad()
def measure(model: Any, prompts: Sequence[int] = PROMPTS) -> list[Cost]:
    """The longest goes first: a graph compiled for a short prompt indexes in 32 bits, and would not serve it."""
    compiled = torch.compile(model, backend=backend)
    return [_cost(model, compiled, prompt) for prompt in sorted(prompts, reverse=True)][::-1]


def _cost(model: Any, compiled: Any, prompt: int) -> Cost:
    tokens = random_tokens(model, 1, prompt_length(model.config, prompt, prompt))
    maybe_mark_dynamic(tokens, 1)
    arguments, device = prefill_arguments(model, tokens), tokens.device
    compiled(**arguments)
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    seconds = wall_seconds(lambda: compiled(**arguments), CALLS, device)
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) if tokens.is_cuda else None
    return Cost(prompt, seconds, peak)


def format_costs(costs: Sequence[Cost]) -> str:
    def memory(cost: Cost) -> list[str]:
        peak = cost.peak_bytes
        return ["", ""] if peak is None else [f"{peak / 2**20:,.0f} MiB", f"{peak / cost.prompt / 2**10:,.0f} KiB"]

    lines = [[f"{cost.prompt:,}", format_seconds(cost.seconds), *memory(cost)] for cost in costs]
    return markdown_table(["Prompt", "Time", "Peak memory above the weights", "Per token"], lines)


if __name__ == "__main__":
    print_report(__doc__, "deepseek-v4-4L-16E", lambda model: format_costs(measure(model)))
