"""A model, its tokenizer and the engine that runs it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.hf.batching.manager import Manager


@dataclass(frozen=True)
class Served:
    name: str
    model: Any
    tokenizer: Any
    manager: Manager
    max_new_tokens: int
    """For a request that sets none."""

    @property
    def fatal_error(self) -> BaseException | None:
        return self.manager.background_thread_status.fatal_error

    @property
    def end_tokens(self) -> list[int | None]:
        ends = self.model.generation_config.eos_token_id
        return ends if isinstance(ends, list) else [ends]

    def length_for(self, prompt: Sequence[int], settings: Mapping[str, Any]) -> int:
        """The most tokens that the answer may have. The default gives way to the end of the model's context."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        room, asked = positions - len(prompt), settings.get("max_new_tokens")
        if (asked or 1) > room:
            wanted = f"a prompt of {len(prompt)} tokens and {asked or 1} more"
            raise ValueError(f"the model has {positions} positions, too few for {wanted}")
        return asked or int(min(self.max_new_tokens, room))

    def submit(self, key: str, prompt: Sequence[int], settings: Mapping[str, Any], streaming: bool = False) -> None:
        """Asks for one answer, whatever the model's own settings say."""
        keywords = {**settings, "num_return_sequences": 1, "tokenizer": self.tokenizer}
        self.manager.add_request(list(prompt), request_id=key, streaming=streaming, **keywords)


@contextlib.contextmanager
def serving(name: str, model: Any, tokenizer: Any, max_new_tokens: int) -> Iterator[Served]:
    """Compiles an accelerated model and starts its engine. What has not ended with the block is dropped."""
    manager = model.init_continuous_batching()
    if not isinstance(manager, Manager):  # transformers' own would drop the settings of each request.
        raise ValueError(f"the engine cannot run {name!r}, for the reason above")
    try:
        manager.warmup()
        manager.start()
        yield Served(name, model, tokenizer, manager, max_new_tokens)
    finally:
        manager.stop(hard_stop=True)
