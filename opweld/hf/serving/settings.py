"""A request's settings, from the JSON of OpenAI's API to the keywords of `add_request`."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Field:
    keyword: str
    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


def _is_number(value: object) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))


def _number(keyword: str, bounds: str, within: Callable[[float], bool]) -> _Field:
    return _Field(keyword, f"a number {bounds}", lambda value: _is_number(value) and within(value), float)


def _whole(keyword: str, least: int) -> _Field:
    def accepts(value: Any) -> bool:  # pandas writes a column of whole numbers as 2.0 if it has gaps.
        return _is_number(value) and value == int(value) and least <= value < 2**63

    return _Field(keyword, f"a whole number from {least} to 2^63 - 1", accepts, int)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_stops(value: object) -> bool:
    return all(isinstance(each, str) and each for each in _listed(value))


def _are_biases(value: object) -> bool:
    return isinstance(value, dict) and all(token.isdecimal() and _is_number(bias) for token, bias in value.items())


def _by_sequence(biases: Mapping[str, float]) -> dict[tuple[int], float]:
    return {(int(token),): float(bias) for token, bias in biases.items()}


_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
FIELDS = dict.fromkeys(_LENGTHS, _whole("max_new_tokens", 1)) | {
    "n": _whole("num_return_sequences", 1),
    "seed": _whole("seed", 0),
    "temperature": _number("temperature", "of at least 0", lambda value: value >= 0),
    "top_k": _whole("top_k", 0),
    "top_p": _number("top_p", "from 0 to 1", lambda value: 0 <= value <= 1),
    "min_p": _number("min_p", "from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": _number("repetition_penalty", "above 0", lambda value: value > 0),
    "frequency_penalty": _number("frequency_penalty", "from -2 to 2", lambda value: abs(value) <= 2),
    "presence_penalty": _number("presence_penalty", "from -2 to 2", lambda value: abs(value) <= 2),
    "stop": _Field("stop", "a string that is not empty, or a list of such", _are_stops, _listed),
    "logit_bias": _Field("sequence_bias", "an object with a number for each token id", _are_biases, _by_sequence),
}
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


def settings_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Null means that a field is not given. Raises a `ValueError` that names the first one that is unknown or bad."""
    settings: dict[str, Any] = {}
    for name, value in fields.items():
        if value is None:
            continue
        if (field := FIELDS.get(name)) is None:
            raise ValueError(f"{name!r} is not supported; the settings are {', '.join(FIELDS)}")
        if not field.accepts(value):
            raise ValueError(f"{name} is {json.dumps(value):.80}, but must be {field.wanted}")
        if settings.setdefault(field.keyword, field.convert(value)) != field.convert(value):
            raise ValueError(f"{name} contradicts another name for the same setting")
    # transformers would ignore these for a model that is greedy by default.
    if settings.get("temperature") == 0 or settings.get("top_p") == 0:
        settings = {name: value for name, value in settings.items() if name not in _SAMPLING} | {"do_sample": False}
    elif settings.keys() & _SAMPLING:
        settings["do_sample"] = True
    return {name: value for name, value in settings.items() if value not in ([], {})}


def check_messages(messages: object) -> None:
    """A chat template renders nearly anything, and leaves out in silence what it does not expect."""
    if not isinstance(messages, list) or not messages:
        raise ValueError("messages must be a list that is not empty")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be an object with a role")
        if not re.fullmatch("[a-z_]+", role := message["role"]):  # Models have roles of their own, so none are listed.
            raise ValueError(f"message {number} has the role {role!r}, which must be a lower-case word such as 'user'")
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"message {number} has no content")
        check_text(message.get("content"))


def check_text(content: object) -> None:
    if not isinstance(content, str | list | None):
        raise ValueError(f"content must be a string or a list of parts, not {json.dumps(content):.80}")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise ValueError(f"content must be text, and this is not: {json.dumps(part):.80}")
