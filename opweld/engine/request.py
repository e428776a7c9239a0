"""What a caller asks of the engine, and what has come of it so far."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch import Tensor

NO_PENALTIES = (1.0, 0.0, 0.0)


@dataclass(frozen=True)
class Sampling:
    """A row's settings for `sample_tokens`. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: tuple[float, float, float] = NO_PENALTIES
    """For repetition, frequency and presence."""
    seed: int = 0


@dataclass(eq=False)
class Request:
    tokens: "array[int]"
    """The prompt, to which the engine appends."""
    max_length: int
    takes_what_fits: bool = False
    """Whether a smaller cache may lower `max_length`."""
    sampling: Sampling = Sampling()
    eos: Collection[int] = ()
    process: Callable[[Tensor, Tensor], Tensor] | None = None
    """From the tokens so far and float32 logits, both with a batch of 1, to the logits that are sampled."""
    should_stop: Callable[["array[int]"], bool] | None = None

    prompt_length: int = field(init=False)
    logprobs: list[float] = field(init=False, default_factory=list)
    started: float | None = field(init=False, default=None)
    error: str | None = field(init=False, default=None)
    is_over: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def accept(self, token: int, logprob: float) -> None:
        if token < 0:
            self.fail("its logits hold a NaN or an infinity, or rule out every token")
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.is_over = token in self.eos or len(self.tokens) >= self.max_length
        if self.should_stop is not None and not self.is_over:
            try:
                self.is_over = self.should_stop(self.tokens)
            except Exception as error:
                self.fail(f"its test for stopping raised {error!r}")

    def fail(self, reason: str) -> None:
        self.error, self.is_over = reason, True
