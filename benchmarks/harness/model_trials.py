"""A model under one compiler: cold compilation, peak memory, distance from eager and wall time."""

import gc
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opweld.benchmarks.harness import hardware
from opweld.benchmarks.harness.tasks import TASKS, Decode, Task, Verify
from opweld.benchmarks.harness.timing import PROFILED_CALLS, profile_kernels, wall_seconds
from opweld.benchmarks.harness.trial import Trial, relative_difference
from opweld.benchmarks.reporting.results import Machine, Measurement, Row
from opweld.custom_ops.gemm.quantized.rounding import check_format
from opweld.graph_passes.options import Options
from opweld.graph_passes.recording import recorded_rewrites
from opweld.hf.models import is_decoder, load_config, load_model, prompt_length, random_model
from opweld.hf.speculative.refusals import check_decoder
from opweld.quantization.quantize import quantize

DEFAULT_TASKS = {
    "llama-1b": ("prefill", "decode", "generate", "train"),
    "llama-8b-8L": ("prefill", "decode"),
    "qwen3-30b-a3b-4L": ("prefill", "decode", "train"),
    "gpt-oss-20b-4L": ("prefill", "decode"),
    "qwen3.5-9b-4L": ("prefill", "decode", "verify"),
    "deepseek-v4-4L-16E": ("prefill",),
}
DTYPE = torch.bfloat16
# A second length compiles again, with dynamic shapes, and a CUDA graph is recorded only after a trial run.
WARM_UP_CALLS = 5
_CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class Contender:
    name: str
    backend: str | None
    """The backend of `torch.compile`; None runs the model as it is."""
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: str | None = None
    """The format that `opweld.quantize` rounds the model to first."""
    patched_by_liger: bool = False


OPWELD, INDUCTOR, EAGER = Contender("opweld", "opweld"), Contender("Inductor", "inductor"), Contender("eager", None)
DECODE_STEP = Contender("opweld's decode step", "opweld")


def variant(options: Mapping[str, Any]) -> Contender:
    """opweld with other options, for an ablation."""
    try:
        Options.parse(options=options)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"bad variant: {str(error).partition(', known options')[0]}") from error
    settings = " ".join(f"{key.removeprefix('opweld.')}={value}" for key, value in options.items())
    return Contender(f"opweld[{settings}]", "opweld", options)


def liger() -> Contender:
    if importlib.util.find_spec("liger_kernel") is None:
        raise ValueError("timing Liger needs the package liger-kernel")
    return Contender("Liger", None, patched_by_liger=True)


def _patch_with_liger(model: Any) -> None:
    """This also changes transformers' classes, which is harmless in a trial's own process."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if model.config.model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise ValueError(f"Liger has no patches for {model.config.model_type}")
    MODEL_TYPE_TO_APPLY_LIGER_FN[model.config.model_type](model=model)


def quantized(format: str) -> Contender:
    check_format(format)
    return Contender(f"opweld[{format}]", "opweld", weights=format)


@dataclass
class ModelTrial(Trial):
    model_name: str
    task_class: type[Task]
    batch: int
    tokens: int
    contender: Contender

    cold_caches = True

    def prepare(self) -> None:
        (measurement,) = self.row.measurements
        torch.manual_seed(0)
        self._model = load_model(self.model_name, self.device, DTYPE)
        if self.contender.weights:
            quantize(self._model, self.contender.weights)
        if self.contender.patched_by_liger:
            _patch_with_liger(self._model)
        self._task = self.task_class(self._model, self.batch, self.tokens)
        self._forward = self._task.compile(self.contender.backend, self.contender.options)
        with recorded_rewrites() as report:  # Later calls may compile the same sites again.
            warm_up_seconds = wall_seconds(self._step, 1, self.device)
        measurement.fused = dict(report.fused)
        warm_up_seconds += sum(wall_seconds(self._step, 1, self.device) for _ in range(WARM_UP_CALLS - 1))
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats(self.device)
        output = self._step()
        if self.device.type == "cuda":
            measurement.peak_bytes = hardware.peak_bytes(self.device)
        if self.contender.backend is not None:
            measurement.compile_seconds = warm_up_seconds
            # Eager runs only now, so that it neither adds to the peak nor warms anything up for the compiler.
            actual = self._task.result(output)
            measurement.difference = relative_difference(actual, self._task.eager_result(WARM_UP_CALLS + 1))

    def time_round(self) -> None:
        self._step()  # Another process has had the device, and the allocator may have to grow again.
        self.row.measurements[0].samples.append(wall_seconds(self._step, self._task.calls_per_round, self.device))

    def profile(self) -> None:
        self.row.measurements[0].kernels = profile_kernels(self._step, self.device)

    def _step(self) -> torch.Tensor:
        return self._task.step(self._forward)


def model_races(
    selectors: Sequence[str],
    contenders: Sequence[Contender],
    machine: Machine,
    device: torch.device,
    *,
    rounds: int,
    batch: int = 1,
    tokens: int | None = None,
) -> list[list[Trial]]:
    """The trials for each `MODEL[:TASK]`, or for the default set. Bad input raises before anything is run."""
    races: list[list[Trial]] = []
    chosen = dict.fromkeys(pair for selector in selectors or DEFAULT_TASKS for pair in _parse(selector))
    for model_name, task_name in chosen:
        task, config = TASKS[task_name], load_config(model_name)
        if task.needs_decoder and not is_decoder(config):
            raise ValueError(f"{task_name} needs a causal language model, and {model_name!r} is not one")
        calls = WARM_UP_CALLS + 1 + rounds * (task.calls_per_round + 1) + PROFILED_CALLS
        length = prompt_length(config, tokens, task.default_tokens, spare=task.added_tokens(calls))

        outline = random_model(config, torch.device("meta"), DTYPE)
        if task is Verify:
            check_decoder(outline, "16-bit", {})
        weights = sum(parameter.nbytes for parameter in outline.parameters())
        working = task.working_bytes(outline.config.get_text_config(), batch, length)
        memory = _CONTEXT_BYTES + weights * (2 if task.trains else 1) + working

        name = f"{model_name} {task_name}" + (
            "" if (batch, length) == (1, task.default_tokens) else f" {batch}x{length}"
        )
        races.append([])
        for contender, work in _line_up(contenders, task):
            ours = contender.backend == "opweld" and work is task
            row = Row("model", name, machine, [Measurement(contender.name, ours)])
            races[-1].append(ModelTrial(row, device, memory, model_name, work, batch, length, contender))
    return races


def _line_up(contenders: Sequence[Contender], task: type[Task]) -> list[tuple[Contender, type[Task]]]:
    """Verifying calls opweld's ops under any compiler. What it must be weighed against is a plain decode step."""
    if task is Verify:
        return [*((each, task) for each in contenders if each.backend == "opweld"), (DECODE_STEP, Decode)]
    return [(each, task) for each in contenders]


def _parse(selector: str) -> list[tuple[str, str]]:
    model_name, _, task_name = selector.rpartition(":")
    if not model_name:
        return [(selector, task_name) for task_name in DEFAULT_TASKS.get(selector, ("prefill",))]
    if task_name not in TASKS:
        raise ValueError(f"unknown task {task_name!r} in {selector!r}: choose from {', '.join(TASKS)}")
    return [(model_name, task_name)]
