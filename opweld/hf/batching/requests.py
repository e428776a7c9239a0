"""From transformers' settings for generation to the engine's requests."""

import copy
import functools
import math
import operator
import random
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from opweld.engine.request import Request, Sampling
from opweld.hf.steps import Notices
from opweld.hf.warpers import split_processors

_OURS = ("seed", "frequency_penalty", "presence_penalty", "tokenizer", "logits_processor", "stop")
_READING_EOS = ("min_length", "min_new_tokens", "exponential_decay_length_penalty", "bad_words_ids")
_WARPERS = ("temperature", "top_k", "top_p", "min_p")
_UNLIMITED = 1 << 30
MAX_SAMPLES = 4096


class Recipe:
    """The settings of one or more requests. Bad ones raise `ValueError` or `TypeError`, as do bad prompts."""

    def __init__(self, model: Any, config: GenerationConfig, settings: Mapping[str, Any], notices: Notices) -> None:
        self._model, self._config = model, copy.copy(config)
        config, given = self._config, {name: value for name, value in settings.items() if value is not None}
        if unknown := [name for name in given if name not in _OURS and name not in vars(config)]:
            raise ValueError(f"{' and '.join(unknown)} is not a setting of generation")
        vars(config).update({name: value for name, value in given.items() if name not in _OURS})
        if not config.do_sample and (idle := [name for name in _WARPERS if given.get(name)]):
            notices.give(f"{' and '.join(idle)} has no effect without do_sample=True")
        if (config.num_beams or 1) > 1 or config.max_time is not None:
            raise ValueError("num_beams and max_time cannot be used in continuous batching")
        for name, most in (("temperature", math.inf), ("top_p", 1), ("min_p", 1), ("repetition_penalty", math.inf)):
            setattr(config, name, _number(name, getattr(config, name), 0, most))
        config.do_sample = bool(config.do_sample) and config.temperature != 0
        self.samples = _integer("num_return_sequences", config.num_return_sequences, 1, MAX_SAMPLES) or 1
        self.seed = _integer("seed", given.get("seed"), -(1 << 63), (1 << 64) - 1)
        self._max_new_tokens = _integer("max_new_tokens", config.max_new_tokens, 1, math.inf)
        self._frequency = _number("frequency_penalty", given.get("frequency_penalty", 0), -math.inf, math.inf)
        self._presence = _number("presence_penalty", given.get("presence_penalty", 0), -math.inf, math.inf)
        self._processors = LogitsProcessorList(given.get("logits_processor", ()))
        self._tokenizer = given.get("tokenizer")
        self._stop_strings = _stop_strings("stop_strings", config.stop_strings, self._tokenizer)
        self._stops = _stop_strings("stop", given.get("stop"), self._tokenizer)

        text = model.config.get_text_config(decoder=True)
        self._vocabulary = text.vocab_size
        eos = getattr(text, "eos_token_id", None) if config.eos_token_id is None else config.eos_token_id
        self._eos = [token for token in _ids("eos_token_id", eos, -math.inf, math.inf) if 0 <= token < text.vocab_size]
        # Processors index with these on the device, where a stray one would end every request.
        _ids("forced_eos_token_id", config.forced_eos_token_id, 0, text.vocab_size - 1)
        reads_eos = self._eos and any(getattr(config, name) for name in _READING_EOS)
        config._eos_token_tensor = torch.tensor(self._eos, device=model.device) if reads_eos else None
        self._trained_length = getattr(text, "max_position_embeddings", None) or _UNLIMITED
        # Past its end, a table of positions would stop the device, and with it every request.
        self._most_positions = _UNLIMITED if getattr(text, "rope_parameters", None) else self._trained_length

    def requests(self, prompt: Iterable[int], draw_seed: Callable[[], int]) -> list[Request]:
        """One for each sample."""
        tokens, config = self._tokens(prompt), copy.copy(self._config)
        if self._max_new_tokens is None:
            length = max(min(config.max_length or _UNLIMITED, self._trained_length), len(tokens) + 1)
        else:
            length = len(tokens) + self._max_new_tokens
        if length - 1 > self._most_positions:
            raise ValueError(
                f"its prompt of {len(tokens):,} tokens and {length - len(tokens):,} new ones can never fit, since the"
                f" model has {self._most_positions:,} positions"
            )
        config.max_length, seed = length, self.seed if self.seed is not None or not config.do_sample else draw_seed()
        more_seeds, requests = random.Random(seed) if self.samples > 1 else None, []
        stops = [(stop, 0) for stop in self._stop_strings] + [(stop, len(tokens)) for stop in self._stops]
        should_stop = functools.partial(_completes_a_stop, self._tokenizer, stops) if stops else None
        for sample in range(self.samples):
            seed = more_seeds.getrandbits(63) if more_seeds and sample else seed
            process, sampling = self._choosing(config, tokens, (seed or 0) % (1 << 63))
            takes_what_fits = self._max_new_tokens is None
            requests.append(Request(tokens[:], length, takes_what_fits, sampling, self._eos, process, should_stop))
        return requests

    def _tokens(self, prompt: Any) -> "array[int]":
        try:
            tokens = array("i", list(prompt.tolist() if hasattr(prompt, "tolist") else prompt))
        except (TypeError, OverflowError) as error:
            raise ValueError(f"its prompt must be a flat list of token ids: {error}") from error
        if not tokens:
            raise ValueError("its prompt is empty")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"its prompt has the token {token}, but the vocabulary has {self._vocabulary:,}")
        return tokens

    def _choosing(self, config: GenerationConfig, tokens: "array[int]", seed: int) -> tuple[Any, Sampling]:
        """transformers lists the processors, and the op takes over as many as it can."""
        device, prompt = self._model.device, None
        if config.encoder_repetition_penalty not in (None, 1) or config.encoder_no_repeat_ngram_size:
            prompt = torch.tensor([tokens], device=device)
        every = self._model._get_logits_processor(config, len(tokens), prompt, None, self._processors, device, {})
        leading, warpers = split_processors(every)
        penalties = (warpers.repetition_penalty, self._frequency, self._presence)
        if not config.do_sample:
            return LogitsProcessorList(leading) or None, Sampling(penalties=penalties)
        filters = (min(warpers.top_k, self._vocabulary), warpers.top_p, warpers.min_p)
        return LogitsProcessorList(leading) or None, Sampling(warpers.temperature, *filters, penalties, seed)


def _number(name: str, value: Any, least: float, most: float) -> Any:
    """It must be finite in float32."""
    if value is not None and not (isinstance(value, int | float) and least <= value <= most and abs(value) < 1e38):
        raise ValueError(f"{name} is {value!r}, but must be a finite number from {least} to {most}")
    return value if value is None else float(value)


def _integer(name: str, value: Any, least: float, most: float) -> int | None:
    if value is not None and not (hasattr(value, "__index__") and least <= value <= most):
        raise ValueError(f"{name} is {value!r}, but must be an integer from {least} to {most}")
    return value if value is None else operator.index(value)


def _ids(name: str, value: Any, least: float, most: float) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    checked = (_integer(name, each, least, most) for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in checked if each is not None]


def _stop_strings(name: str, strings: str | Sequence[str] | None, tokenizer: Any) -> list[str]:
    stops = [strings] if isinstance(strings, str) else list(strings or ())
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"{name} is {strings!r}, but must be strings that are not empty")
    if stops and tokenizer is None:
        raise ValueError(f"{name} needs tokenizer=")
    return stops


def _completes_a_stop(tokenizer: Any, stops: list[tuple[str, int]], tokens: "array[int]") -> bool:
    """Whether the last token does. Each string comes with the first token in which it may begin."""

    @functools.cache
    def text(start: int, end: int | None) -> str:
        return tokenizer.decode(tokens[start:end].tolist(), clean_up_tokenization_spaces=False)

    # A token has a byte or more, and the first one's leading space may be dropped.
    earliest = len(tokens) - max(len(stop.encode()) for stop, _ in stops) - 2
    windows = ((stop, max(first, earliest)) for stop, first in stops)
    return any(stop in text(n, None) and text(n, None).rfind(stop) > text(n, -1).rfind(stop) for stop, n in windows)
