"""Reading a JSON Lines file of prompts, one line at a time."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opweld.hf.serving.settings import check_messages, settings_of

MOST_SAMPLES = 1024


@dataclass(frozen=True)
class Prompt:
    line: int
    id: Any
    content: str | list[dict[str, Any]]
    """Text, or a chat's messages."""
    settings: dict[str, Any]
    samples: int
    checksum: int
    """Of what the line says, however it is spelt."""


def read_prompts(path: Path) -> Iterator[Prompt]:
    """Raises a `ValueError` that names the first bad line."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} must be a regular file, since it is checked first and then read again")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if (text := line.decode("utf-8-sig")).strip():
                    yield _parse(number, text.rstrip())
            except UnicodeError:
                raise ValueError(f"{path}, line {number}: this is not text in UTF-8") from None
            except json.JSONDecodeError as error:
                problem = f"this is not one JSON object: {error.msg} (column {error.colno})"
                raise ValueError(f"{path}, line {number}: {problem}") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None


def _parse(number: int, text: str) -> Prompt:
    fields = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(fields, dict):
        raise ValueError('each line must be an object, such as {"prompt": "Once upon a time"}')
    # This also finds what Python reads but could not write back: NaN, and half of a surrogate pair.
    checksum = zlib.crc32(json.dumps(fields, sort_keys=True, ensure_ascii=False, allow_nan=False).encode())
    label, prompt, messages = (fields.pop(name, None) for name in ("id", "prompt", "messages"))
    if (prompt is None) == (messages is None):
        raise ValueError('a line needs either "prompt" or "messages"')
    if messages is not None:
        check_messages(messages)
    elif not isinstance(prompt, str):
        raise ValueError('"prompt" must be a string; a chat goes in "messages"')
    settings = settings_of(fields)
    if (samples := settings.pop("num_return_sequences", 1)) > MOST_SAMPLES:
        raise ValueError(f"n is {samples}, but must be at most {MOST_SAMPLES}")
    return Prompt(number, label, messages or prompt, settings, samples, checksum)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} is given twice")
        fields[name] = value
    return fields
