"""What a model is asked to do in a benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel, StaticCache
from transformers.modeling_outputs import CausalLMOutput

from opweld.graph_passes.compat.torch_internals import options_of_mode
from opweld.hf import accelerate
from opweld.hf.models import prefill_arguments, random_tokens
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.decoder import Decoder
from opweld.hf.speculative.progress import Progress
from opweld.hf.speculative.rounds import verify

Forward = Callable[..., Any]


class Task(ABC):
    """The inputs and state of a sequence of calls. Two instances for one model make the same sequence."""

    default_tokens: ClassVar[int]
    calls_per_round: ClassVar[int]
    needs_decoder: ClassVar[bool] = True
    trains: ClassVar[bool] = False
    mode: ClassVar[str] = "default"
    """The mode of `torch.compile` in which this task is usually run."""

    def __init__(self, model: PreTrainedModel, batch: int, tokens: int) -> None:
        torch.manual_seed(0)
        self.model, self.shape = model.train(self.trains), (batch, tokens)
        self.arguments = self._arguments(random_tokens(model, batch, tokens))

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        """What to make the calls through. Without a backend, that is the model as it is."""
        if backend is None:
            return self.forward
        return torch.compile(self.forward, backend=backend, options={**options_of_mode(self.mode), **options})

    @property
    def forward(self) -> Forward:
        return self.model

    def step(self, forward: Forward) -> torch.Tensor:
        """Make the next call."""
        with torch.no_grad():
            return forward(**self.arguments)[0]

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """A copy of what the step that returned `output` computed, to compare between contenders."""
        return output.to("cpu", torch.float32, copy=True)

    def eager_result(self, calls: int) -> torch.Tensor:
        """What eager computes in the last of so many calls."""
        task = type(self)(self.model, *self.shape)
        for _ in range(calls):
            output = task.step(task.forward)
        return task.result(output)

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        """By how many tokens the sequence has grown after so many calls."""
        return 0

    @classmethod
    def working_bytes(cls, config: PreTrainedConfig, batch: int, tokens: int) -> int:
        """A rough bound on what eager needs for one layer at a time, beside the weights."""
        # Attention written by hand holds about four 16-bit copies of the scores at once.
        scores = 8 * config.num_attention_heads * tokens if config._attn_implementation == "eager" else 0
        return batch * tokens * (100 * config.hidden_size + scores)

    @abstractmethod
    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        """The keywords of each call."""


class Prefill(Task):
    """One pass over a prompt."""

    default_tokens = 4096
    calls_per_round = 5
    needs_decoder = False

    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        return prefill_arguments(self.model, input_ids)


class Decode(Task):
    """One more token after a prompt.

    As in `generate()`, each call moves on by one position. Rewinding the cache would hide what new lengths cost.
    """

    default_tokens = 1024
    calls_per_round = 20
    mode = "reduce-overhead"
    free_positions = 3072

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        if calls > cls.free_positions:
            raise ValueError(f"{calls} decode steps would overrun the cache's {cls.free_positions}: use fewer rounds")
        return calls

    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        batch, tokens = input_ids.shape
        cache = StaticCache(self.model.config, max_cache_len=tokens + self.free_positions)
        arguments = prefill_arguments(self.model, input_ids) | {"past_key_values": cache, "use_cache": True}
        with torch.no_grad():
            self.model(**arguments)
        return arguments | {"input_ids": random_tokens(self.model, batch, 1)}


class Verify(Decode):
    """The model's part of a speculative round: it reads the drafts, judges them greedily, and rolls its cache back.

    The drafts are random, and so refused. The launches are the same for any number accepted.
    """

    drafts = 3

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return super().added_tokens(calls + cls.drafts)

    @property
    def forward(self) -> Forward:
        return _verified_logits

    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        (batch, tokens), mask = input_ids.shape, torch.ones_like(input_ids)
        progress = Progress(batch, tokens + self.free_positions, input_ids.device)
        progress.restart(mask, self.free_positions)
        with torch.no_grad():
            target = Decoder(self.model, progress)
            target.prefill(input_ids, mask)
        chooser = Chooser(batch, self.drafts, input_ids.device)
        return {"target": target, "chooser": chooser, "tokens": random_tokens(self.model, batch, self.drafts + 1)}


def _verified_logits(target: Decoder, chooser: Chooser, tokens: torch.Tensor) -> tuple[torch.Tensor]:
    return (verify(target, chooser, tokens).outputs,)


class _LastScores:
    """A class, since transformers reads the signature of `__call__` for every token, which is slow for a function."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.scores = scores
        return scores


class Generate(Task):
    """A whole greedy `generate()`: after `opweld.accelerate`, or with the static cache that transformers compiles."""

    default_tokens = 1024
    calls_per_round = 1
    new_tokens = 256

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        model: Any = accelerate(self.model, options=options) if backend == "opweld" else self.model
        return partial(model.generate, cache_implementation="static" if backend == "inductor" else None)

    def step(self, forward: Forward) -> torch.Tensor:
        last = _LastScores()
        self._sequences = forward(**self.arguments, logits_processor=[last])
        return last.scores

    def eager_result(self, calls: int) -> torch.Tensor:
        """The last logits for the contender's own tokens, since one near tie would change all that follow."""
        with torch.no_grad():
            return self.result(self.model(**prefill_arguments(self.model, self._sequences[:, :-1])).logits[:, -1])

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return cls.new_tokens

    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        settings = {"max_new_tokens": self.new_tokens, "do_sample": False, "eos_token_id": None}
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **settings}


class Train(Task):
    """The loss and its gradients, without an optimiser."""

    default_tokens = 2048
    calls_per_round = 3
    trains = True
    # Comparing whole gradients would need memory for a second set.
    _COMPARED_PER_PARAMETER = 2**16

    def step(self, forward: Forward) -> torch.Tensor:
        self.model.zero_grad()
        loss = forward(**self.arguments).loss
        loss.backward()
        return loss.detach()

    def result(self, output: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        samples = []
        for parameter in self.model.parameters():
            count = min(parameter.numel(), self._COMPARED_PER_PARAMETER)
            places = torch.randint(parameter.numel(), (count,), generator=generator).to(parameter.device)
            samples.append(parameter.new_zeros(count) if parameter.grad is None else parameter.grad.take(places))
        return super().result(torch.cat(samples))

    @classmethod
    def working_bytes(cls, config: PreTrainedConfig, batch: int, tokens: int) -> int:
        # The loss holds the logits in 16 bits, and three times in 32.
        logits = 14 * batch * tokens * config.vocab_size
        return config.num_hidden_layers * super().working_bytes(config, batch, tokens) + logits

    def _arguments(self, input_ids: torch.Tensor) -> dict[str, Any]:
        return {"input_ids": input_ids, "labels": input_ids, "use_cache": False}


class Loss(Train):
    """As `Train`, with the logits left out of what is compiled."""

    @property
    def forward(self) -> Forward:
        return lambda **arguments: CausalLMOutput(loss=self.model(**arguments).loss)


TASKS: dict[str, type[Task]] = {
    task.__name__.lower(): task for task in (Prefill, Decode, Verify, Generate, Train, Loss)
}
