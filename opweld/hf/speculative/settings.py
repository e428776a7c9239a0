"""The settings of one `generate()` call, read as transformers reads them. Any that would be ignored is refused."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from opweld.fake_impls.checks import Checks

_READ = (
    "max_new_tokens",
    "max_cache_len",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "eos_token_id",
    "pad_token_id",
)
# A model's own settings may hold these, which change no token once there is a prompt and a `max_new_tokens`.
_WITHOUT_EFFECT = ("max_length", "bos_token_id", "use_cache", "cache_implementation", "transformers_version")
_OUR_PENALTIES = ("frequency_penalty", "presence_penalty")
_NEUTRAL = {"min_new_tokens": 0, "min_p": 0, "guidance_scale": 1}

checks = Checks("speculate", torch.device("cpu"))


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int
    """0 keeps all tokens."""
    top_p: float

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise checks.refuse("temperature", self.temperature, "above 0; for greedy decoding, pass do_sample=False")
        if not 0 < self.top_p <= 1:
            raise checks.refuse("top_p", self.top_p, "above 0 and at most 1")
        check_count("top_k", self.top_k, least=0)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    least_capacity: int
    sampling: Sampling | None
    penalties: tuple[float, float, float] | None
    """For repetition, frequency and presence."""
    ends: list[int]
    filler: int
    """What a row holds after its end."""

    @classmethod
    def of(cls, model: Any, given: dict[str, Any]) -> "Settings":
        given = dict(given)
        frequency, presence = (_penalty(name, given.pop(name, None), 0.0) for name in _OUR_PENALTIES)
        config = _resolve(model, given)
        if (repetition := _penalty("repetition_penalty", config.repetition_penalty, 1.0)) <= 0:
            raise checks.refuse("repetition_penalty", repetition, "above 0")
        penalties = (repetition, frequency, presence) if repetition != 1 or frequency or presence else None
        check_count("max_new_tokens", config.max_new_tokens, least=1)
        check_count("max_cache_len", config.max_cache_len or 0, least=0)
        sampling = None
        if config.do_sample:
            temperature, top_p = (1.0 if value is None else value for value in (config.temperature, config.top_p))
            sampling = Sampling(temperature, config.top_k or 0, top_p)
        ends = _as_list(config.eos_token_id)
        filler = [*_as_list(config.pad_token_id), *ends, 0][0]
        return cls(config.max_new_tokens, config.max_cache_len or 0, sampling, penalties, ends, filler)


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise checks.refuse(name, repr(value), f"a whole number, {least} or more")


def _penalty(name: str, value: Any, neutral: float) -> float:
    if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
        raise checks.refuse(name, repr(value), "a finite number")
    return neutral if value is None else float(value)


def _resolve(model: Any, given: dict[str, Any]) -> Any:
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"opweld.speculate: generate() does not take {' or '.join(unknown)}")
    config, _ = model._prepare_generation_config(None, **given)
    neutral = config._get_default_generation_params() | _NEUTRAL
    for name in known:
        if name in _READ or (name in _WITHOUT_EFFECT and name not in given):
            continue
        value = getattr(config, name, None)
        if value is not None and value is not False and value != neutral.get(name):
            origin = "" if name in given else f" It is in the model's generation_config: pass {name}=None to drop it."
            raise ValueError(f"opweld.speculate: {name}={value!r} is not supported.{origin}")
    return config


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()
