"""The parts of `transformers serve` that are reused. They are not documented, and differ between releases."""

import inspect
import pkgutil
from typing import Any

from opweld.custom_ops.runtime.features import Feature

_PACKAGE = "transformers.cli.serving"
_NAMES = {
    "build_server": "server",
    "Modality": "utils",
    "ReasoningText": "utils",
    "ResponseParser": "utils",
    "_StreamError": "utils",
    "response_events_to_chunks": "utils",
}

SERVER = Feature(
    "transformers' server",
    "opweld serve does not start",
    *(f"{_PACKAGE}.{module}:{name}" for name, module in _NAMES.items()),
    on_request=True,
)


def part(name: str) -> Any:
    return pkgutil.resolve_name(f"{_PACKAGE}.{_NAMES[name]}:{name}")


def handler_class(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{_PACKAGE}.{module}:{name}")


def stream_error(message: str) -> Any:
    """5.17 puts the message between JSON's quotes as it is."""
    return part("_StreamError")(" ".join(message.replace('"', "'").replace("\\", "/").split()))


def parsers_take_tokens() -> bool:
    """Those of 5.17 take text."""
    return "tokenizer" in inspect.signature(part("ResponseParser")).parameters


class Backend:
    """What a handler asks of its `model_manager` and `generation_state`, and of the objects that these hand out.

    It names one model, which is loaded already. A subclass generates.
    """

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.model_id = self.force_model = name
        self.model, self.processor = model, tokenizer
        self.model_config, self.generation_config = model.config, model.generation_config
        self.modality, self.use_cb, self._compile = part("Modality").LLM, True, False

    def start_streaming(self, prompt: list[int], parser: Any) -> tuple[int, Any]:
        """The answer's greatest length, and a streamer with `queue`, `total_tokens` and `cancel`."""
        raise NotImplementedError

    async def answer(self, prompt: list[int]) -> tuple[int, str, list[int]]:
        """The answer's greatest length, its text and its tokens."""
        raise NotImplementedError

    def generate_streaming(self, *given: Any, request_id: str = "", response_parser: Any = None) -> tuple[Any, Any]:
        *_, inputs, config = given
        length, streamer = self.start_streaming(inputs["input_ids"], response_parser)
        _note_length(config, length)
        return streamer.queue, streamer

    async def generate_non_streaming(self, *given: Any, request_id: str = "") -> tuple[str, int, list[int]]:
        *_, inputs, config = given
        length, text, tokens = await self.answer(inputs["input_ids"])
        _note_length(config, length)
        return text, len(inputs["input_ids"]), tokens

    def get_engine(self, *_: Any, **__: Any) -> "Backend":
        return self

    def context_length(self, *_: Any) -> None:
        """The subclass checks lengths."""

    # The rest is for 5.17.
    get_manager, init_cb = get_engine, context_length

    def process_model_name(self, name: str) -> str:
        return self.model_id

    def load_model_and_processor(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.model, self.processor

    def get_model_modality(self, *_: Any, **__: Any) -> Any:
        return self.modality

    def use_continuous_batching(self, *_: Any) -> bool:
        return True


def _note_length(config: Any, length: int) -> None:
    """The handler reads it back, to say why the answer ended."""
    (config if isinstance(config, dict) else vars(config))["max_new_tokens"] = length
