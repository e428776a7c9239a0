"""Settings by layer: GPTQModel's `dynamic` and auto-round's `extra_config`."""

import functools
from collections.abc import Callable

import regex  # type: ignore[import-untyped]  # transformers needs it too. GPTQModel's patterns are PCRE, unlike re's.

from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored
from opweld.quantization.checkpoints.settings import Settings


def by_layer(make_reader: Callable[[Settings], Reader], settings: Settings) -> Reader:
    """An override is read once a quantised layer needs it, since those of dense layers say such things as 16 bits."""
    dynamic, extra = settings.sections("dynamic"), settings.sections("extra_config")
    default = make_reader(settings)
    patterns = []
    for key, own in dynamic.items():
        pattern = compile_pattern(key[2:] if key.startswith(("+:", "-:")) else key, settings.name("dynamic"))
        if not key.startswith("-:"):  # which leaves layers dense, as their tensors show
            patterns.append((pattern.match, own))
    for key, own in extra.items():  # a name or a pattern, and "mlp.gate" is not meant for "mlp.gate_proj"
        own.refuse_transforms()
        patterns.append((compile_pattern(rf"(?:{key})(?:$|\.)", settings.name("extra_config")).search, own))

    @functools.cache
    def reader_of(own: Settings) -> Reader:
        return make_reader(settings.overridden(own))

    def read(stored: Stored) -> Codes:
        own = extra.get(stored.name) or next((own for matches, own in patterns if matches(stored.name)), None)
        return (reader_of(own) if own else default)(stored)

    return read


def compile_pattern(pattern: str, key: str) -> regex.Pattern:
    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"{key} has {pattern!r}, which is not a regular expression: {error}") from error
