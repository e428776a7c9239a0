"""A language model's prefill, decoding and generation."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import CompileConfig, StaticCache

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.tasks.base import Forward, Task
from opweld.graph_passes.compat.cuda_graph_internals import options_of_mode
from opweld.hf import accelerate
from opweld.hf.models import prefill_arguments, random_tokens
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.decoder import Decoder
from opweld.hf.speculative.progress import Progress
from opweld.hf.speculative.rounds import verify


class Prefill(Task):
    """One pass over a prompt."""

    group = "Prefill"
    default_tokens = 4096
    kinds = (Kind.DECODER, Kind.ENCODER)

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        return prefill_arguments(self.model, random_tokens(self.model, batch, tokens))


class PrefillInFP8(Prefill):
    weights = "fp8"


class PrefillInBlocksOfFP8(Prefill):
    weights = "fp8-block128"


class Decode(Task):
    """One more token after a prompt.

    As in `generate()`, each call moves on by one position. Rewinding the cache would hide what new lengths cost.
    """

    group = "Decoding"
    default_tokens = 1024
    calls_per_round = 20
    needs_mask = True
    mode = "reduce-overhead"
    free_positions = 3072

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        if calls > cls.free_positions:
            raise ValueError(f"{calls} decode steps would overrun the cache's {cls.free_positions}: use fewer rounds")
        return calls

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        config = model.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        cache = 4 * config.num_hidden_layers * heads * head * batch * (tokens + cls.free_positions)
        return cache + super().working_bytes(model, batch, tokens, is_compiled)

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        cache = StaticCache(self.model.config, max_cache_len=tokens + self.free_positions)
        arguments = prefill_arguments(self.model, random_tokens(self.model, batch, tokens))
        arguments |= {"past_key_values": cache, "use_cache": True}
        with torch.no_grad():
            self.model(**arguments)
        return arguments | {"input_ids": random_tokens(self.model, batch, 1)}


class Verify(Decode):
    """The model's part of a speculative round: it reads the drafts, judges them greedily, and rolls its cache back.

    The drafts are random, and so refused. The launches are the same for any number accepted.
    """

    group = "Speculation"
    drafts = 3

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return super().added_tokens(calls + cls.drafts)

    @property
    def forward(self) -> Forward:
        return _verified_logits

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        input_ids = random_tokens(self.model, batch, tokens)
        mask = torch.ones_like(input_ids)
        progress = Progress(batch, tokens + self.free_positions, input_ids.device)
        progress.restart(mask, self.free_positions)
        with torch.no_grad():
            target = Decoder(self.model, progress)
            target.prefill(input_ids, mask)
        chooser = Chooser(batch, self.drafts, input_ids.device)
        return {"target": target, "chooser": chooser, "tokens": random_tokens(self.model, batch, self.drafts + 1)}


def _verified_logits(target: Decoder, chooser: Chooser, tokens: torch.Tensor) -> tuple[torch.Tensor]:
    return (verify(target, chooser, tokens).outputs,)


class LastScores:
    """A class, since transformers reads the signature of `__call__` for every token, which is slow for a function."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.input_ids, self.scores = input_ids, scores
        return scores


class Generate(Task):
    """A whole greedy `generate()`: after `opweld.accelerate`, or with the static cache that transformers compiles."""

    group = "Decoding"
    default_tokens = 1024
    calls_per_round = 1
    needs_mask = True
    new_tokens = 256

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        if backend == "opweld":
            return accelerate(self.model, options=options).generate
        if backend is None:
            return self.model.generate
        spelt_out: dict[str, Any] = {"mode": None, "options": {**options_of_mode(Decode.mode), **options}}
        settings = CompileConfig(**spelt_out) if options else None
        return partial(self.model.generate, cache_implementation="static", compile_config=settings)

    def step(self, forward: Forward) -> torch.Tensor:
        self._generate = partial(forward, **self.arguments)
        return self._generate()

    @classmethod
    def eager_result(cls, model: Any, batch: int, tokens: int, calls: int) -> None:
        """One near tie would change all the tokens that follow, so eager is given the contender's own afterwards."""

    def difference(self, output: torch.Tensor, eager_result: torch.Tensor | None) -> float:
        """The logits come from a call of their own, since the processor that keeps them could slow the timed ones."""
        self._generate(logits_processor=[last := LastScores()])
        with torch.no_grad():
            logits, allowed = self._last_logits(last.input_ids), ~last.scores.isneginf()
        return super().difference(last.scores[allowed], self.result(logits[allowed]))

    def _last_logits(self, sequences: torch.Tensor) -> torch.Tensor:
        return self.model(**prefill_arguments(self.model, sequences)).logits[:, -1]

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return cls.new_tokens

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        input_ids = random_tokens(self.model, batch, tokens)
        settings = {"max_new_tokens": self.new_tokens, "do_sample": False, "eos_token_id": None}
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **settings}
