"""Whole steps of one of TRL's trainers with LoRA, from the batch's collation to the optimiser."""

import contextlib
import random
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from opweld.benchmarks.harness import hardware, networks
from opweld.benchmarks.harness.contenders import missing_package
from opweld.benchmarks.harness.timing import profile_kernels, synchronize
from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.reporting.results import Machine, Measurement, Row
from opweld.graph_passes.recording import recorded_rewrites
from opweld.hf import accelerate

OURS = "opweld"
CONTENDERS: dict[str, dict[str, Any]] = {
    OURS: {},
    "TRL": {},
    "Inductor": {"torch_compile": True},
    "Liger": {"use_liger_kernel": True},
}
_RANK, _COMPLETION_TOKENS, _WARM_UP_ROUNDS = 16, 256, 2


@dataclass(frozen=True)
class Recipe:
    model: str
    batch: int
    lengths: dict[str, tuple[int, int]]
    """The fewest and the most tokens of each column."""
    steps: int
    """Of a round. Every round takes the same batches, whose lengths differ."""
    baselines: tuple[str, ...]
    working_bytes: int
    samples: int = 1
    """How many of a batch's rows are made from one of the data."""


RECIPES = {
    "SFT": Recipe("llama-1b", 8, {"text": (256, 1023)}, 4, ("TRL", "Inductor", "Liger"), 6 << 30),
    "DPO": Recipe(
        "llama-1b",
        8,
        {"prompt": (64, 256), "chosen": (128, 512), "rejected": (128, 512)},
        4,
        ("TRL", "Inductor", "Liger"),
        8 << 30,
    ),
    "GRPO": Recipe("qwen3-0.6b", 32, {"prompt": (64, 256)}, 1, ("TRL",), 10 << 30, samples=8),
}


@dataclass
class TrainerTrial(Trial, transformers.TrainerCallback):
    """A trainer owns its loop, so all rounds are timed within `prepare`."""

    kind: str
    recipe: Recipe
    rounds: int

    cold_caches = True

    def prepare(self) -> None:
        (measurement,), self._stack = self.row.measurements, contextlib.ExitStack()
        with self._stack:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            self._trainer, self._start = self._build(folder), self.host.clock()
            with recorded_rewrites() as report:
                self._trainer.train()
        measurement.fused = dict(report.fused)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        (measurement,), (done, within) = self.row.measurements, divmod(state.global_step, self.recipe.steps)
        if within or done < _WARM_UP_ROUNDS:
            return
        synchronize(self.device)
        if done > _WARM_UP_ROUNDS:
            measurement.samples.append((self.host.clock() - self._start) / self.recipe.steps)
            measurement.peak_bytes = hardware.peak_bytes(self.device) if self.device.type == "cuda" else None
        else:
            measurement.compile_seconds = self.host.clock() - self._start
            self._stack.enter_context(self.host.alone())
            if self.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.device)
        self._start = self.host.clock()

    def time_round(self) -> None:
        """`prepare` has taken the samples."""

    def profile(self) -> None:
        """Of a forward and backward pass. GRPO's would begin with a rollout."""
        if self.recipe.samples == 1:
            trainer, batch = self._trainer, next(iter(self._trainer.get_train_dataloader()))
            self.row.measurements[0].kernels = profile_kernels(
                lambda: trainer.training_step(trainer.model_wrapped, batch), self.device, self.host.alone
            )

    def _build(self, folder: str) -> Any:
        import peft
        import trl

        torch.manual_seed(0)
        name, recipe = self.row.measurements[0].contender, self.recipe
        model = networks.load(recipe.model, self.device)
        vocabulary = model.config.get_text_config().vocab_size
        settings = CONTENDERS[name] | {
            "per_device_train_batch_size": recipe.batch,
            "max_steps": (_WARM_UP_ROUNDS + self.rounds) * recipe.steps,
            "train_sampling_strategy": "sequential",
            "use_cpu": self.device.type == "cpu",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        given: dict[str, Any] = {}
        if self.kind == "GRPO":
            settings |= {"num_generations": recipe.samples, "max_completion_length": _COMPLETION_TOKENS}
            given["reward_funcs"] = _lengths
        return getattr(trl, f"{self.kind}Trainer")(
            accelerate(model) if name == OURS else model,
            args=getattr(trl, f"{self.kind}Config")(folder, **settings),
            train_dataset=_dataset(recipe, vocabulary, _WARM_UP_ROUNDS + self.rounds),
            processing_class=_tokenizer(vocabulary),
            peft_config=peft.LoraConfig(r=_RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[self],
            **given,
        )


def _lengths(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def _tokenizer(vocabulary: int) -> Any:
    """A word for each token."""
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": f"w{vocabulary - 1}", "eos_token": f"w{vocabulary - 2}"}
    return transformers.TokenizersBackend(tokenizer_object=words, **special)


def _dataset(recipe: Recipe, vocabulary: int, rounds: int) -> Any:
    import datasets
    import pyarrow

    draw, rows = random.Random(0), recipe.steps * recipe.batch // recipe.samples

    def text(lengths: tuple[int, int]) -> str:
        return "".join(f" w{draw.randrange(vocabulary - 2)}" for _ in range(draw.randint(*lengths))) + " "

    columns = {name: [text(lengths) for _ in range(rows)] * rounds for name, lengths in recipe.lengths.items()}
    return datasets.Dataset(pyarrow.table(columns), fingerprint="random words")


def trials_of(kind: str, recipe: Recipe, rounds: int, machine: Machine, device: torch.device) -> list[Trial]:
    weights = sum(each.nbytes for each in networks.load(recipe.model, torch.device("meta")).parameters())
    trials: list[Trial] = []
    for name in (OURS, *recipe.baselines):
        obstacle = missing_package("trl") or missing_package("liger_kernel" if name == "Liger" else "peft")
        row = Row("model", f"{recipe.model} {kind}", machine, [Measurement(name, name == OURS, not_run=obstacle)])
        trials.append(TrainerTrial(row, device, weights + recipe.working_bytes, kind, recipe, rounds, seconds=60))
    return trials
