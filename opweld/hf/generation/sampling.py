"""Has `generate()` run one op in place of its penalty and its warpers, with the same draws from torch's generator.

`torch.multinomial` takes the argmax of the probabilities over exponential times. So where nobody asks for the scores,
the op divides by those times too, and transformers' loop is told to take the argmax.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from opweld.custom_ops.runtime.features import Feature
from opweld.fake_impls.tokens import MAX_VOCABULARY
from opweld.graph_passes.compat.torch_internals import assert_on_device
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.methods import method_wrapped
from opweld.hf.warpers import Warpers, is_plain, split_processors

DEVICES = ("cuda",)
"""Those on which the op is faster than what it replaces."""

FUSED_SAMPLING = Feature(
    "fused sampling",
    "generate() runs transformers' own processors",
    "transformers:GenerationMixin._get_logits_processor",
    "transformers:GenerationMixin._sample",
)

# The op replays its launches only for shapes that it has met, so the sequences are padded to a multiple of this.
_LENGTH_STEP = 1024


@contextmanager
def fused_sampling(model: Any, runs_on: Callable[[object], bool]) -> Iterator[None]:
    """Within it, for the call whose cache `runs_on` accepts."""

    def fuse(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        processors, config = make(*args, **kwargs), kwargs.get("generation_config")
        is_ours = runs_on((kwargs.get("model_kwargs") or {}).get(CACHE_ARGUMENT))
        if not is_ours or config is None or type(processors) is not LogitsProcessorList or (config.num_beams or 1) > 1:
            return processors
        fused = FusedProcessors(processors)
        if _may_draw(model, config):
            fused.draws, config.do_sample = True, False  # The call has its own copy of the settings.
        return fused

    if FUSED_SAMPLING.is_on and model.device.type in DEVICES:
        with method_wrapped(model, "_get_logits_processor", fuse):
            yield
    else:
        yield


class FusedProcessors(LogitsProcessorList):
    """It holds the same processors, and reads their settings at each step, since their owner may change them."""

    draws = False
    """Whether the argmax of its result is a draw from the scores."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return _process(self, input_ids, scores, self.draws, kwargs)


def _process(processors: Sequence[Any], input_ids: Any, scores: Any, draws: bool, kwargs: dict[str, Any]) -> Tensor:
    if length := len(_split(processors)[0]):
        scores = _process(processors[: length - 1], input_ids, scores, False, kwargs)
        scores = _apply(processors[length - 1], input_ids, scores, kwargs)
    run = LogitsProcessorList(processors[length:])
    if not run and not draws:
        return scores
    changed, warpers, first_seen = _split(run)
    if changed or not _fits(input_ids, scores):
        scores = run(input_ids, scores, **kwargs)
        return torch.zeros_like(scores).scatter_(1, torch.multinomial(scores.softmax(-1), 1), 1) if draws else scores

    seen = None
    if warpers.repetition_penalty != 1:
        seen = F.pad(input_ids, (0, -input_ids.shape[1] % _LENGTH_STEP), value=-1)
    times = scores.new_empty(scores.shape).exponential_() if draws else None
    scores, is_sound = torch.ops.opweld.warp_logits.default(
        scores,
        *(warpers.temperature, warpers.top_k, warpers.top_p, warpers.min_p, warpers.repetition_penalty),
        *(seen, None if seen is None or first_seen is None else first_seen.to(seen.device), times),
    )
    if draws:
        assert_on_device(is_sound.all(), "generate() cannot sample from scores with a NaN, +inf or no finite value")
    return scores


def _apply(processor: Any, input_ids: Any, scores: Any, kwargs: dict[str, Any]) -> Tensor:
    """transformers suppresses tokens with `torch.isin`, which for Whisper's list sorts and waits for the device."""
    if is_plain(processor, SuppressTokensLogitsProcessor, "suppress_tokens"):
        tokens, applies = processor.suppress_tokens, True
    elif is_plain(processor, SuppressTokensAtBeginLogitsProcessor, "begin_suppress_tokens", "begin_index"):
        tokens, applies = processor.begin_suppress_tokens, input_ids.shape[-1] == processor.begin_index
    else:
        tokens = None
    if not isinstance(tokens, Tensor) or tokens.dtype != torch.int64 or type(scores) is not Tensor:
        return LogitsProcessorList([processor])(input_ids, scores, **kwargs)
    if not applies:
        return scores
    width = scores.shape[-1]
    places = tokens.to(scores.device).flatten().clamp(-1, width)  # Tokens outside the vocabulary go to a spare flag.
    flags = scores.new_zeros(width + 1, dtype=torch.bool).index_fill_(0, places, True)
    return scores.masked_fill(flags[:width], -torch.inf)


def _split(processors: Sequence[Any]) -> tuple[list[Any], Warpers, Tensor | None]:
    """Also takes a penalty that leaves out each row's padding, as newer releases make it, and gives those lengths."""
    leading, warpers = split_processors(processors)
    last = leading[-1] if leading and warpers.repetition_penalty == 1 else None
    is_penalty = is_plain(last, RepetitionPenaltyLogitsProcessor, "penalty", "prompt_ignore_length")
    if last is not None and is_penalty and isinstance(last.prompt_ignore_length, Tensor):
        return leading[:-1], warpers._replace(repetition_penalty=last.penalty), last.prompt_ignore_length
    return leading, warpers, None


def _fits(input_ids: Tensor, scores: Tensor) -> bool:
    """A processor before the warpers may have returned anything."""
    return (
        type(scores) is Tensor
        and (scores.dtype, scores.device, scores.dim()) == (torch.float32, input_ids.device, 2)
        and scores.device.type in DEVICES
        and len(scores) == len(input_ids)
        and scores.shape[1] <= MAX_VOCABULARY
        and _sorts_stably(scores.shape[1], scores.device)
    )


def _may_draw(model: Any, config: GenerationConfig) -> bool:
    kind = type(model)
    is_plain_loop = kind.generate is GenerationMixin.generate and kind._sample is GenerationMixin._sample
    shows_scores = config.return_dict_in_generate and config.output_scores
    return bool(config.do_sample) and is_plain_loop and not shows_scores and _draws_by_racing(model.device)


@functools.cache
def _sorts_stably(width: int, device: torch.device) -> bool:
    """Which ties top-p keeps is up to an unstable sort. A GPU's is stable all the same, but for very short rows."""
    ties = (torch.arange(2 * width, device=device).view(2, width) % 7).float()
    return torch.sort(ties).indices.equal(torch.sort(ties, stable=True).indices)


@functools.cache
def _draws_by_racing(device: torch.device) -> bool:
    """torch does not promise this, so it is tried, with generators of its own."""
    theirs, ours = (torch.Generator(device).manual_seed(0) for _ in range(2))
    weights = torch.linspace(1, 2, 4096, dtype=torch.float32, device=device).repeat(8, 1)
    drawn = torch.multinomial(weights, 1, generator=theirs)[:, 0]
    raced = (weights / torch.empty_like(weights).exponential_(generator=ours)).argmax(1)
    return drawn.equal(raced) and theirs.get_state().equal(ours.get_state())
