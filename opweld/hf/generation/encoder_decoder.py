"""`generate()` of an encoder-decoder. Once its source is held in the cache, its steps are those of any decoder."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.utils import ModelOutput

from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.options import Options
from opweld.hf.cache import StepCache
from opweld.hf.generation import Generation
from opweld.hf.generation.call import Call
from opweld.hf.generation.encoding import Encoding
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.generation.refusals import makes_own_masks, refusal, refusal_of_call
from opweld.hf.generation.repeating import runs_no_callers_code
from opweld.hf.generation.source import MASK, OUTPUTS, STATES, DecoderCache, has_one_length, hides_masked_positions
from opweld.hf.methods import Method, original, stands_in
from opweld.hf.module_internals import gradient_hooks_set_aside
from opweld.hf.steps import Notices, turn

_OF_A_SEQUENCE = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_OTHER_NAME = {name: f"decoder_{name}" for name in _OF_A_SEQUENCE} | {f"decoder_{x}": x for x in _OF_A_SEQUENCE}


def _swapped(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the target's inputs the names that a decoder-only model has for them, or gives them back their own."""
    return {_OTHER_NAME.get(name, name): value for name, value in inputs.items()}


def _run_decoder(forward: Method, is_filled: bool, **inputs: Any) -> Seq2SeqLMOutput:
    """It returns none of the encoder's results, which a replay would have to copy."""
    cache = inputs[CACHE_ARGUMENT]
    outputs = forward(**_swapped(inputs) | cache.source.arguments | {CACHE_ARGUMENT: cache.paired(is_filled)})
    return Seq2SeqLMOutput(logits=outputs.logits, **{CACHE_ARGUMENT: cache})


class DecoderCall(Call):
    """Its first step is a prefill even if it has one token, since it computes the source's keys and values."""

    mask_name = "decoder_attention_mask"

    def _tokens_of(self, inputs: dict[str, Any]) -> Tensor:
        return inputs["decoder_input_ids"]

    def _decodes(self, inputs: dict[str, Any]) -> bool:
        return self.has_stepped and super()._decodes(inputs)

    def step(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        target = _swapped({name: value for name, value in inputs.items() if name not in (OUTPUTS, MASK)})
        return super().step(functools.partial(_run_decoder, forward, self.has_stepped), target)


class EncoderDecoderGeneration(Generation):
    """A model's own `generate` may run transformers' loop many times, as Whisper's does. Each run is a call."""

    @staticmethod
    def _refusal(model: Any, format: str, options: Options) -> str | None:
        if format != "16-bit":
            return f'{type(model).__name__} is an encoder-decoder, so its cache must be "16-bit"'
        if makes_own_masks(model):
            return f"{type(model).__name__} is an encoder-decoder that makes its own masks for generate()"
        return refusal(model, format, options)

    def _start(self) -> None:
        super()._start()
        self._encoding = Encoding(self.options)
        self._pads: dict[int, bool] = {}
        """Whether a source may be padded, by the model's `Survey.key`."""
        self._training_notices = Notices(f"opweld.accelerate: {type(self.model).__name__}.forward()")

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_installed:
            return self._original("generate")(*args, **kwargs)
        model, is_undisturbed, calls = self.model, runs_no_callers_code(self.model, args, kwargs), 0

        def run(generate: Method, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if owner is not model:  # an assistant
                return generate(owner, *args, **kwargs)
            calls += 1
            return self._run(DecoderCall(True, is_undisturbed), functools.partial(generate, model), args, kwargs)

        with turn(), contextlib.ExitStack() as stack:
            for part in (model.get_encoder(), model.get_decoder()):
                with contextlib.suppress(NotImplementedError, AttributeError):  # It has no embeddings.
                    stack.enter_context(gradient_hooks_set_aside(part))
            if not _disables_compile(model, args, kwargs):
                stack.enter_context(self._encoding.standing_in(model.get_encoder()))
            if type(model).generate is GenerationMixin.generate:
                return self._run(DecoderCall(True, is_undisturbed), self._original("generate"), args, kwargs)
            with overridden(GenerationMixin, "generate", run):
                result = self._original("generate")(*args, **kwargs)
        if not calls:
            self._notices.give("a call's decoder is not accelerated, since it does not run transformers' own loop")
        return result

    def _runs_the_plain_loop(self) -> bool:
        return True

    def _refusal_of_call(
        self,
        config: GenerationConfig,
        mode: GenerationMode,
        arguments: Mapping[str, Any],
        model_kwargs: Mapping[str, Any],
        is_given: bool,
    ) -> str | None:
        cache, outputs = model_kwargs.get(CACHE_ARGUMENT), model_kwargs.get(OUTPUTS)
        own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        if reason := refusal_of_call(self.model, config, mode, arguments, own, is_given):
            return reason
        if is_given:
            return "it is an encoder-decoder's, and brings a cache"
        if config.prefill_chunk_size:
            return "it is an encoder-decoder's, and has a prefill_chunk_size"
        if self.model.training:  # Layer drop would break the graph at each layer.
            return "the model is in train mode"
        if not stands_in(self.model, "forward", self._forward):
            return "its forward was replaced"
        is_tensors = isinstance(outputs, ModelOutput) and all(isinstance(each, Tensor) for each in outputs.values())
        if not is_tensors or STATES not in outputs or outputs[STATES].dim() != 3:  # type: ignore[operator,index]
            return f"its {OUTPUTS} are not a ModelOutput of tensors with a {STATES}"
        return None

    def _empty_cache(self, format: str, batch: int) -> StepCache:
        return DecoderCache(self.model.config)

    def _new_cache(self, format: str, batch: int) -> StepCache:
        """Its layers learn their shapes once there is a source."""
        with self._leaving_no_trace():
            return self._empty_cache(format, batch)

    def _take_cache(self, purpose: tuple[Any, ...], model_kwargs: Mapping[str, Any]) -> StepCache:
        cache = super()._take_cache(purpose, model_kwargs)
        assert isinstance(cache, DecoderCache)
        batch, _, key, *_ = purpose
        forward, outputs, mask = original(self.model, "forward", None), model_kwargs[OUTPUTS], model_kwargs.get(MASK)
        could_pad = has_one_length(outputs, mask)
        if could_pad and key not in self._pads:
            with self._leaving_no_trace():
                self._pads[key] = hides_masked_positions(forward, outputs)
        cache.source.hold(outputs, mask, could_pad and self._pads[key])
        if not cache.is_in_use:
            with self._leaving_no_trace():
                tokens = torch.zeros(batch, 1, dtype=torch.int64, device=self.model.device)
                _run_decoder(
                    forward, False, input_ids=tokens, use_cache=True, return_dict=True, **{CACHE_ARGUMENT: cache}
                )
            cache.drop_unused_layers()
        return cache

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        trains = inputs.get("labels") is not None and torch.is_grad_enabled()
        if trains and self.is_installed and not torch.compiler.is_compiling():
            self._training_notices.give('an encoder-decoder trains uncompiled: use torch.compile(backend="opweld")')
        return super()._forward(*args, **inputs)


def _disables_compile(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """The encoder runs before transformers has settled the call's settings."""
    configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)
    settings = (kwargs.get("disable_compile"), *(getattr(config, "disable_compile", None) for config in configs))
    return next((bool(setting) for setting in settings if setting is not None), False)
