"""What every task has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.trial import relative_difference
from opweld.graph_passes.compat.cuda_graph_internals import options_of_mode
from opweld.hf.models import prompt_length

Forward = Callable[..., Any]


class Task(ABC):
    """The inputs and state of a sequence of calls. Two instances for one model make the same sequence."""

    group: ClassVar[str]
    """The heading that the chart lists it under."""
    default_tokens: ClassVar[int]
    default_batch: ClassVar[int] = 1
    calls_per_round: ClassVar[int] = 5
    kinds: ClassVar[tuple[Kind, ...]] = (Kind.DECODER,)
    """The models that can do it."""
    package: ClassVar[str | None] = None
    trains: ClassVar[bool] = False
    needs_mask: ClassVar[bool] = False
    """Whether padding, packing or a cache's empty slots hide some keys."""
    mode: ClassVar[str] = "default"
    """The mode of `torch.compile` in which this task is usually run."""
    weights: ClassVar[str | None] = None
    """A format that the user accepts for weights and activations, and that opweld rounds the model to."""
    precision: ClassVar[str | None] = None
    """Likewise, for the option "opweld.precision"."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        torch.manual_seed(0)
        self.model, self.shape = model.train(self.trains), (batch, tokens)
        self.arguments = self._arguments(batch, tokens)

    @classmethod
    def adapt(cls, model: Any) -> Any:
        """The model that every contender starts from."""
        return model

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

    @classmethod
    def eager_result(cls, model: Any, batch: int, tokens: int, calls: int) -> torch.Tensor | None:
        """What eager computes in the last of so many calls, if that can be known beforehand."""
        task = cls(model, batch, tokens)
        for _ in range(calls if cls.added_tokens(calls) else 1):
            output = task.step(task.forward)
        return task.result(output)

    def difference(self, output: torch.Tensor, eager_result: torch.Tensor | None) -> float:
        assert eager_result is not None
        return relative_difference(self.result(output), eager_result)

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        """By how many tokens the sequence has grown after so many calls."""
        return 0

    @classmethod
    def length(cls, model: Any, requested: int | None, calls: int) -> int:
        """The tokens in each sequence. A request that the model cannot take raises `ValueError`."""
        return prompt_length(model.config, requested, cls.default_tokens, spare=cls.added_tokens(calls))

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        """An estimate of the most that is needed beside the weights. A compiler keeps about half of what eager does."""
        config = model.config.get_text_config()
        # Attention written by hand holds about four 16-bit copies of the scores at once, and an indexer two in 32 bits.
        heads = config.num_attention_heads if config._attn_implementation == "eager" else 0
        scores = 8 * max(heads, getattr(config, "index_n_heads", 0)) * tokens
        return batch * tokens * (80 * config.hidden_size + scores) // (2 if is_compiled else 1)

    @classmethod
    def checking_bytes(cls, model: Any, batch: int, tokens: int) -> int:
        """The same for `eager_result`."""
        return cls.working_bytes(model, batch, tokens, is_compiled=False)

    @abstractmethod
    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        """The keywords of each call."""
