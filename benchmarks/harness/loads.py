"""Loads of requests, and the contenders that answer each."""

import enum
import random
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Load:
    lengths: tuple[tuple[int, int], ...]
    """Of each prompt, and of its answer."""
    samples: int = 1
    """Answers to each prompt."""
    repeats: int = 1
    """A short load is timed so many times in a round."""
    streams: bool = False
    """Whether a manager is timed to the first token of a longer answer, as a client that streams would wait."""

    @property
    def tokens_out(self) -> int:
        return self.samples * sum(answer for _, answer in self.lengths)

    def draw(self, vocabulary: int, seed: int) -> list[tuple[list[int], int]]:
        """Each request's prompt and the length of its answer. With a new seed, no prefix is in a cache already."""
        source = random.Random(seed)
        requests = [(source.choices(range(vocabulary), k=prompt), answer) for prompt, answer in self.lengths]
        return [request for request in requests for _ in range(self.samples)]


class Way(enum.Enum):
    ENGINE = "engine"
    GENERATE = "generate"
    TRANSFORMERS = "transformers"


@dataclass(frozen=True)
class Entrant:
    name: str
    way: Way
    settings: dict[str, Any] = field(default_factory=lambda: {"do_sample": False})
    shares_prefixes: bool = True
    in_fp8: bool = False
    """Its weights, its activations and its KV cache."""


@dataclass(frozen=True)
class Event:
    """A row of the table. The others are measured against its first entrant."""

    kind: str
    model: str
    load: Load
    entrants: tuple[Entrant, ...]

    @property
    def name(self) -> str:
        return f"{self.model}:{self.kind}"


def _uniform(count: int, least: int, most: int, total: int) -> list[int]:
    """The first draw with this sum, which pins the amount of work."""
    source = random.Random(0)
    while sum(lengths := source.choices(range(least, most + 1), k=count)) != total:
        pass
    return lengths


_SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}

_ENGINE = Entrant("engine", Way.ENGINE)
_GENERATE = Entrant("generate()", Way.GENERATE)
_TRANSFORMERS = Entrant("transformers' continuous batching", Way.TRANSFORMERS)
_USUAL = (_ENGINE, _GENERATE, _TRANSFORMERS)
_SHARING = (
    Entrant(_ENGINE.name, Way.ENGINE, _SAMPLED),
    Entrant("engine, no sharing", Way.ENGINE, _SAMPLED, shares_prefixes=False),
    Entrant(_TRANSFORMERS.name, Way.TRANSFORMERS, _SAMPLED),
)
_SAMPLING = (
    Entrant("engine, sampling", Way.ENGINE, _SAMPLED),
    Entrant("engine, greedy", Way.ENGINE),
    Entrant("generate(), sampling", Way.GENERATE, _SAMPLED),
    Entrant("generate(), greedy", Way.GENERATE),
)
_MIXED = Load(tuple(zip(_uniform(128, 100, 1024, 70_314), _uniform(128, 100, 512, 39_122), strict=True)))

KINDS: dict[str, tuple[Load, tuple[Entrant, ...], tuple[str, ...]]] = {
    "mixed": (_MIXED, _USUAL, ("llama-1b", "llama-8b", "qwen3-30b-a3b-4L", "gpt-oss-20b-4L", "qwen3.5-9b-4L")),
    "long": (Load(((1000, 1000),) * 256), _USUAL, ("llama-8b",)),
    "long-fp8": (Load(((1000, 1000),) * 512), (Entrant(_ENGINE.name, Way.ENGINE, in_fp8=True),), ("llama-8b",)),
    "shared": (Load(((1024, 16),) * 64, samples=8), _SHARING, ("llama-1b",)),
    "sampling": (Load(((512, 128),), repeats=3), _SAMPLING, ("qwen3-0.6b",)),
    "first-token": (Load(((256, 1),), repeats=20, streams=True), _USUAL, ("llama-1b",)),
    "alone": (Load(((1024, 256),)), _USUAL, ("llama-1b",)),
}
"""The load, the entrants and the default models of each."""


def select(selector: str) -> list[Event]:
    """KIND gives its default models, and MODEL:KIND that one."""
    model, _, kind = selector.rpartition(":")
    if kind not in KINDS:
        raise ValueError(f"{selector!r} is not KIND or MODEL:KIND, with one of {', '.join(KINDS)}")
    load, entrants, models = KINDS[kind]
    return [Event(kind, each, load, entrants) for each in ([model] if model else models)]
