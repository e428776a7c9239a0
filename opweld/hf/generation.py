"""`generate()` with compiled steps. The loop stays transformers' own, with its sampling, stopping and streaming."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, StaticCache
from transformers.generation.configuration_utils import GenerationMode
from transformers.masking_utils import create_masks_for_generate

from opweld.fake_impls.cache import FORMATS
from opweld.fake_impls.checks import Checks
from opweld.graph_passes.backend import backend
from opweld.graph_passes.options import Options
from opweld.graph_passes.torch_internals import (
    cuda_graphs_in_this_thread,
    maybe_mark_dynamic,
)
from opweld.hf import attention, masks
from opweld.hf.cache import GenerationCache, capacity_for
from opweld.hf.deepseek_v4.cache import CompressedCache
from opweld.hf.methods import replace_method
from opweld.hf.refusals import compresses, makes_own_masks, refusal
from opweld.hf.steps import decode_options, prefill_options, turn
from opweld.hf.stopping import deferred_stop_checks

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# Newer releases have renamed the argument.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(create_masks_for_generate).parameters else "past_key_values"
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "token_type_ids": 1}


class Generation:
    """Stands in for some of a model's methods, which act as before outside the calls that it takes on."""

    def __init__(self, model: Any, format: str, options: Mapping[str, Any], caller: str = "accelerate") -> None:
        """`caller` is the public function that errors name."""
        Checks(caller, torch.device("cpu")).choice("cache", format, FORMATS)
        if reason := refusal(model, format, Options.parse(options=options)):
            raise ValueError(f"opweld.{caller}: {reason}")
        self.model, self.format, self.options, self.caller = model, format, dict(options), caller
        self.stand_ins: dict[str, Callable[..., Any]] = {
            "generate": self._generate,
            "forward": self._forward,
            "_prepare_cache_for_generation": self._prepare_cache,
        }
        earlier = getattr(model, "_opweld_generation", None)
        self.originals = earlier.originals if earlier else {name: getattr(model, name) for name in self.stand_ins}
        self.spare: tuple[tuple[Any, ...], GenerationCache] | None = None
        """The last call's cache, and what it was made for. New addresses would need a new CUDA graph."""
        self.steps: tuple[Callable[..., Any], Callable[..., Any]] | None = None
        self.active: GenerationCache | None = None
        self.reusable_for: tuple[Any, ...] | None = None

    def install(self) -> None:
        self.try_the_cache()
        cuda_graphs_in_this_thread()  # Other threads then share this one's, which `torch.compiler.reset()` can reach.
        for name, stand_in in self.stand_ins.items():
            replace_method(self.model, name, stand_in, self.originals[name])
        if not makes_own_masks(self.model):
            self.model.create_masks_for_generate = self._padding_mask
        self.model._opweld_generation = self

    def try_the_cache(self) -> None:
        if self.format == "16-bit":
            self._new_cache(batch=1, capacity=1)
            return
        previous = self.model.config._attn_implementation
        self.model.set_attn_implementation(attention.NAME)
        try:
            self._new_cache(batch=1, capacity=1)
        except Exception as error:
            self.model.set_attn_implementation(previous)
            if not isinstance(error, AttributeError | TypeError):
                raise
            raise ValueError(
                f"opweld.{self.caller}: {type(self.model).__name__} works on its cached keys and values itself, so its"
                ' cache must be "16-bit"'
            ) from error

    @torch.no_grad()
    def _new_cache(self, batch: int, capacity: int) -> GenerationCache:
        """One token goes through it first, which tells each layer its shapes and its device."""
        cache: GenerationCache
        if compresses(self.model):
            cache = CompressedCache(self.model.config, batch, capacity, self.model.device)
        else:
            cache = GenerationCache(self.model.config, capacity, self.format)
        tokens = torch.zeros(batch, 1, dtype=torch.int64, device=self.model.device)
        self.originals["forward"](input_ids=tokens, use_cache=True, **{CACHE_ARGUMENT: cache})
        return cache

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with turn(), deferred_stop_checks(self._is_active_cache):
            outer, self.active, self.reusable_for = (self.active, self.reusable_for), None, None
            try:
                return self.originals["generate"](*args, **kwargs)
            finally:
                if self.active is not None and self.reusable_for:
                    self.spare = (self.reusable_for, self.active)
                self.active, self.reusable_for = outer

    def _prepare_cache(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        config, given = generation_config, model_kwargs.get(CACHE_ARGUMENT)
        prepare = self.originals["_prepare_cache_for_generation"]
        prepare(config, model_kwargs, generation_mode, batch_size, max_cache_length)
        cache = model_kwargs.get(CACHE_ARGUMENT)
        if isinstance(cache, GenerationCache):
            cache.make_room(max_cache_length)
        if not _is_plain_call(config, generation_mode):
            return
        if given is None and isinstance(cache, DynamicCache | StaticCache) and not cache.offloading:
            batch = batch_size * max(config.num_beams or 1, config.num_return_sequences or 1)
            purpose = (batch, *_circumstances(self.model))
            cache = model_kwargs[CACHE_ARGUMENT] = self._take_cache(
                purpose, max(max_cache_length, config.max_cache_len or 0)
            )
            self.reusable_for = None if config.return_dict_in_generate else purpose
        if isinstance(cache, GenerationCache):
            self.active, config.disable_compile = cache, True

    def _take_cache(self, purpose: tuple[Any, ...], tokens: int) -> GenerationCache:
        spare, self.spare = self.spare, None
        cache = spare[1] if spare and spare[0] == purpose and spare[1].capacity >= tokens else None
        del spare  # before another is allocated
        if cache is None:
            cache = self._new_cache(purpose[0], capacity_for(tokens))
        cache.reset()
        return cache

    def _padding_mask(self, **arguments: Any) -> Any:
        """Leaves the making of the causal masks to the compiled step, and gives it a mask of a fixed length."""
        mask, active = arguments["attention_mask"], self.active
        if active is None or not self._is_active(arguments):
            if isinstance(arguments.get(CACHE_ARGUMENT), CompressedCache):
                return mask
            return create_masks_for_generate(**arguments)
        return masks.for_step(mask, arguments["inputs_embeds"], active)

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        forward = self.originals["forward"]
        if args or not self._is_active(inputs):
            return forward(*args, **inputs)
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        prefill, decode = self._compiled_steps()
        if tokens.shape[1] == 1:
            return decode(forward, inputs)
        for name, axis in _TOKEN_AXES.items():
            if isinstance(tensor := inputs.get(name), Tensor):
                inputs[name] = tensor.clone()  # the mark must not stay on the caller's tensor
                maybe_mark_dynamic(inputs[name], axis % tensor.dim())
        return prefill(forward, inputs)

    def _is_active(self, arguments: dict[str, Any]) -> bool:
        return self._is_active_cache(arguments.get(CACHE_ARGUMENT))

    def _is_active_cache(self, cache: Any) -> bool:
        return self.active is not None and cache is self.active

    def _compiled_steps(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self.steps is None:
            self.steps = (
                torch.compile(_prefill, backend=backend, options=prefill_options(self.options)),
                torch.compile(_decode, backend=backend, options=decode_options(self.options), dynamic=False),
            )
        return self.steps

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles and allocates for itself."""
        return vars(self) | {"steps": None, "spare": None}


# Two functions, since Dynamo keeps what it has learnt about shapes by function.
def _prefill(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _decode(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _circumstances(model: Any) -> tuple[Any, ...]:
    """What decides the device, the dtype and the kind of a cache's tensors."""
    kind = model.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return model.device, model.dtype, autocast, torch.is_inference_mode_enabled()


def _is_plain_call(config: GenerationConfig, mode: GenerationMode) -> bool:
    """Others take tokens back out of the cache, or keep outputs that the next replay would overwrite."""
    keeps_more = config.output_attentions or config.output_hidden_states
    return mode in _MODES and not (keeps_more or config.is_assistant or config.disable_compile)
