"""Reading the run of transformers' own processors that ends a list, so that one op can stand in for it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


class Warpers(NamedTuple):
    """In the order in which they apply. Each default changes nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


# For each field of `Warpers`: the class, and the attribute that holds the setting.
_SOURCES = {
    "repetition_penalty": (RepetitionPenaltyLogitsProcessor, "penalty"),
    "temperature": (TemperatureLogitsWarper, "temperature"),
    "top_k": (TopKLogitsWarper, "top_k"),
    "top_p": (TopPLogitsWarper, "top_p"),
    "min_p": (MinPLogitsWarper, "min_p"),
}
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


def split_processors(processors: Iterable[Any]) -> tuple[LogitsProcessorList, Warpers]:
    """The leading processors, which must run as they are, and the settings of those that follow them."""
    leading, settings = LogitsProcessorList(processors), {}
    for field, (kind, attribute) in reversed(_SOURCES.items()):
        if leading and is_plain(leading[-1], kind, attribute):
            settings[field] = getattr(leading.pop(), attribute)
    return leading, Warpers(**settings)


def is_plain(processor: Any, kind: type, *settings: str) -> bool:
    """Whether it is of just that class, and only these attributes are set. Another may be a newer option."""
    if type(processor) is not kind or not vars(processor).keys() >= set(settings):
        return False
    others = {name: value for name, value in vars(processor).items() if name not in settings and value is not None}
    return all(isinstance(value, int | float) and value == _DEFAULTS.get(name) for name, value in others.items())
