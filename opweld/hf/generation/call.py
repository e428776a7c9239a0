"""One accelerated `generate()`: its steps, and the cache that they run on."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opweld.hf.cache import StepCache, room_after
from opweld.hf.generation import masks
from opweld.hf.generation.inputs import run_decode, run_prefill, tokens_of
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.generation.repeating import Repeater
from opweld.hf.generation.stopping import Finished, LateStop


class Call:
    """It has no `cache` until transformers has settled the call's settings, and none if the call is not accelerated."""

    steps: tuple[Callable[..., Any], Callable[..., Any]]
    mask_name = "attention_mask"

    def __init__(self, pads_masks: bool, is_undisturbed: bool) -> None:
        self.pads_masks = pads_masks
        self.repeater = Repeater() if is_undisturbed else None
        self.cache: StepCache | None = None
        self.purpose: tuple[Any, ...] = ()
        self.kept: Any = None
        """The cache that the call would have run on. The tokens are left there if the caller `keeps` it."""
        self.keeps = False
        self.length = 0
        """The tokens in `cache`, which the host would otherwise have to wait for."""
        self.limit = 0
        """The most tokens that the call is expected to cache."""
        self.has_stepped = False
        self.sequences: Tensor | None = None
        self.stop = LateStop()
        self.stop_limit: int | None = None

    def runs_on(self, cache: object) -> bool:
        return cache is not None and cache is self.cache

    def prepare_inputs(self, prepare: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Around `prepare_inputs_for_generation`."""
        cache = self.cache
        if cache is None or not self.runs_on(kwargs.get(CACHE_ARGUMENT)):
            return prepare(*args, **kwargs)
        if self.sequences is None:  # PEFT's prefix tuning brings a cache of its own, of the kind that it is shown.
            inputs = prepare(*args, **kwargs | {CACHE_ARGUMENT: self.kept})
            if inputs.get(CACHE_ARGUMENT) not in (None, self.kept):
                return inputs
        self.sequences = args[0] if args else kwargs["input_ids"]
        if not self.pads_masks:  # The model's own masks are made here, as wide as the cache, and must hold the tokens.
            given = (self.sequences, kwargs.get("inputs_embeds"))
            count = kwargs.get("next_sequence_length") or max(each.shape[1] for each in given if each is not None)
            self._make_room(int(count))
        inputs = prepare(*args, **kwargs)
        if inputs.get(CACHE_ARGUMENT) is None:  # Phi-3 starts again where its RoPE changes frequencies.
            cache.reset()
            self.length = 0
        tokens = self._tokens_of(inputs)
        if self._make_room(tokens.shape[1]):
            inputs = prepare(*args, **kwargs)
        self.length += tokens.shape[1]
        mask = inputs.get(self.mask_name)
        if self.pads_masks and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)):
            inputs[self.mask_name] = masks.for_step(mask, tokens, cache, self.length)
        # Dynamo guards their order, and newer releases leave the mask out if nothing is padded.
        return dict(sorted((inputs | {CACHE_ARGUMENT: cache}).items()))

    def _tokens_of(self, inputs: dict[str, Any]) -> Tensor:
        return tokens_of(inputs)

    def _decodes(self, inputs: dict[str, Any]) -> bool:
        return tokens_of(inputs).shape[1] == 1

    def _make_room(self, tokens: int) -> bool:
        """Returns whether the cache has grown."""
        assert self.cache is not None
        capacity, length = self.cache.capacity, self.length + tokens
        self.cache.make_room(room_after(length, self.limit) if tokens > 1 else length)
        return self.cache.capacity > capacity

    def step(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        compiled_prefill, compiled_decode = self.steps
        if self._decodes(inputs):
            run = functools.partial(run_decode, compiled_decode, forward, inputs, self.pads_masks)
            outputs = self.repeater.step(inputs, run) if self.repeater else run()[1]
        else:
            self.repeater = self.repeater and Repeater()
            outputs = run_prefill(compiled_prefill, forward, inputs, self.pads_masks)
        self.has_stepped, self.stop.limit = True, self.stop_limit
        if self.stop.has_finished():
            raise Finished
        return outputs
