"""The rows of the default run, and the selectors that name rows."""

import dataclasses
import re
from dataclasses import dataclass

from opweld.benchmarks.harness.contenders import (
    EAGER,
    EAGER_FLA,
    FLEX,
    IN_16_BITS,
    INDUCTOR,
    INDUCTOR_FLA,
    KERNELS_ALONE,
    LIGER,
    NO_MASK,
    NO_MASK_FLA,
    TORCHAO,
    TUNED,
    Contender,
)
from opweld.benchmarks.harness.tasks import TASKS


@dataclass(frozen=True)
class Workload:
    model: str
    task: str
    batch: int | None = None
    tokens: int | None = None
    """With `batch`, None for the task's default."""
    baselines: tuple[Contender, ...] | None = None
    """Those that are not clearly slower than another, as measured on an H200 at this size. None races all."""
    seconds: int = 30
    """About how long a contender compiles on one core, tuning aside."""

    def resized(self, batch: int | None, tokens: int | None) -> "Workload":
        """At another size, it is not known which baseline is the strongest."""
        resized = dataclasses.replace(self, batch=batch or self.batch, tokens=tokens or self.tokens)
        return self if resized._size == self._size else dataclasses.replace(resized, baselines=None)

    @property
    def _size(self) -> tuple[int, int]:
        return self.batch or TASKS[self.task].default_batch, self.tokens or TASKS[self.task].default_tokens


DEFAULT_WORKLOADS = (
    Workload("llama-1b", "prefill", baselines=(NO_MASK,)),
    Workload("llama-1b", "prefill", 1, 256, baselines=(NO_MASK, INDUCTOR)),
    Workload("llama-1b", "decode", baselines=(TUNED,)),
    Workload("llama-1b", "generate", baselines=(TUNED, INDUCTOR), seconds=50),
    Workload("llama-1b", "train", baselines=(NO_MASK,), seconds=55),
    Workload("llama-1b", "train", 4, baselines=(NO_MASK,), seconds=55),
    Workload("llama-8b-8L", "prefill", baselines=(NO_MASK,)),
    Workload("llama-8b-8L", "prefill-fp8", baselines=(TORCHAO,)),
    Workload("llama-8b-8L", "decode", baselines=(TUNED, INDUCTOR), seconds=20),
    Workload("llama-8b-8L", "train", 1, 4096, baselines=(NO_MASK,), seconds=40),
    Workload("llama-8b-8L", "train-fp8", 1, 4096, baselines=(NO_MASK,), seconds=40),
    Workload("llama-8b-8L", "lora", baselines=(NO_MASK,), seconds=65),
    Workload("llama-8b-8L", "lora-autocast", baselines=(NO_MASK,), seconds=65),
    Workload("llama-8b-8L", "lora-loss", baselines=(NO_MASK, LIGER), seconds=65),
    Workload("llama-8b-8L", "lora-packed", baselines=(INDUCTOR, FLEX), seconds=75),
    Workload("qwen3-0.6b", "decode", baselines=(TUNED,), seconds=60),
    Workload("qwen3-30b-a3b-4L", "prefill", baselines=(NO_MASK,)),
    Workload("qwen3-30b-a3b-4L", "prefill-fp8-block128", baselines=(IN_16_BITS,)),
    Workload("qwen3-30b-a3b-4L", "decode", baselines=(TUNED,), seconds=20),
    Workload("qwen3-30b-a3b-4L", "train", baselines=(NO_MASK,), seconds=60),
    Workload("qwen3-30b-a3b-4L", "train-fp8", baselines=(NO_MASK,), seconds=60),
    Workload("gpt-oss-20b-4L", "prefill", baselines=(FLEX,), seconds=45),
    Workload("gpt-oss-20b-4L", "decode", baselines=(KERNELS_ALONE,)),
    Workload("qwen3.5-9b-4L", "prefill", baselines=(NO_MASK_FLA, EAGER_FLA), seconds=70),
    Workload("qwen3.5-9b-4L", "decode", baselines=(TUNED,)),
    Workload("qwen3.5-9b-4L", "verify"),
    Workload("kimi-linear-4L-16E", "prefill", 1, 2048, baselines=(NO_MASK_FLA, EAGER_FLA), seconds=70),
    Workload("kimi-linear-4L-16E", "decode", baselines=(TUNED, INDUCTOR_FLA), seconds=70),
    Workload("deepseek-v3-2L-16E", "decode", 8, 4096, baselines=(INDUCTOR,)),
    Workload("deepseek-v3.2-2L-16E", "prefill", baselines=(INDUCTOR,), seconds=40),
    Workload("deepseek-v4-4L-16E", "prefill", baselines=(INDUCTOR,), seconds=90),
    Workload("granite4-h-4L", "prefill", 1, 2048, baselines=(EAGER,), seconds=40),
    Workload("whisper-turbo", "transcribe", baselines=(TUNED, INDUCTOR), seconds=60),
    Workload("bert-base", "encode"),
    Workload("modernbert-9L", "encode", 16, 2048, baselines=(INDUCTOR, FLEX), seconds=40),
    Workload("vit-l-8L", "images", baselines=(NO_MASK, EAGER), seconds=20),
    Workload("qwen3-vl-8b-4L", "first-token", baselines=(NO_MASK, INDUCTOR), seconds=60),
    Workload("flux-6L", "denoise", baselines=(INDUCTOR,), seconds=40),
    Workload("flux-6L", "denoise-fp8", baselines=(INDUCTOR, TORCHAO), seconds=40),
    Workload("wan-3L", "denoise", 1, 32760, baselines=(INDUCTOR,)),
)


def select(selector: str) -> list[Workload]:
    """The workloads of `MODEL[:TASK[:BATCHxTOKENS]]`."""
    parts = re.fullmatch(r"(.*?)(?::([^:]*)(?::(\d+)x(\d+))?)?", selector, re.DOTALL)
    assert parts
    model, task, *size = parts.groups()
    known = [each for each in DEFAULT_WORKLOADS if each.model == model and task in (None, each.task)]
    if task is None:
        return known or [Workload(model, "prefill")]
    if task not in TASKS:
        raise ValueError(f"unknown task {task!r} in {selector!r}: choose from {', '.join(TASKS)}")
    batch, tokens = (int(each) if each else None for each in size)
    if 0 in (batch, tokens):
        raise ValueError(f"the batch and the length in {selector!r} must be positive")
    sized = [each.resized(batch, tokens) for each in known or [Workload(model, task)]]
    return [next((each for each in sized if each in known), sized[0])]
