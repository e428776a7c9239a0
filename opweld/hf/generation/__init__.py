"""`generate()` with compiled steps. The loop stays transformers' own, with its sampling, stopping and streaming."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, GenerationMixin, StaticCache
from transformers.generation.configuration_utils import GenerationMode
from transformers.masking_utils import create_masks_for_generate

from opweld.fake_impls.checks import Checks
from opweld.fake_impls.kv_cache import CODECS, STATIC
from opweld.graph_passes.compat.cuda_graph_internals import cuda_graphs_in_this_thread
from opweld.graph_passes.options import Options
from opweld.hf.cache import StepCache, lasting_tensors, room_after
from opweld.hf.deepseek_v4.cache import CompressedCache
from opweld.hf.generation import media, stopping
from opweld.hf.generation.call import Call
from opweld.hf.generation.inputs import decode, prefill
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.generation.refusals import compresses, makes_own_masks, refusal, refusal_of_call
from opweld.hf.generation.repeating import runs_no_callers_code
from opweld.hf.generation.sampling import fused_sampling
from opweld.hf.indexed_cache import IndexedCache, has_indexer
from opweld.hf.interfaces import attention
from opweld.hf.kept_cache import GenerationCache
from opweld.hf.methods import Method, method_wrapped, original, replace_method, restore_method, stands_in
from opweld.hf.module_internals import attributes_restored, gradient_hooks_set_aside
from opweld.hf.steps import Compiled, Notices, compiled_step, log, prefill_options, turn
from opweld.hf.survey import Survey, survey
from opweld.hf.vision.towers import Towers
from opweld.quantization.checkpoints import cache_scales

_PREPARE_CACHE, _MAKE_MASKS = "_prepare_cache_for_generation", "create_masks_for_generate"
_STORED = ("model", "format", "options", "caller", "originals", "implementation", "is_installed")

# The innermost call in this thread, with its model and its arguments.
_current: ContextVar[tuple[Any, Call, Mapping[str, Any]] | None] = ContextVar("call", default=None)


class Generation:
    """Stands in for some of a model's methods, which act as before outside the calls that it takes on."""

    def __init__(self, model: Any, format: str, options: Mapping[str, Any], caller: str = "accelerate") -> None:
        """`caller` is the public function that errors name."""
        Checks(caller, torch.device("cpu")).choice("cache", format, CODECS)
        if reason := self._refusal(model, format, Options.parse(options=options)):
            raise ValueError(f"opweld.{caller}: {reason}")
        self.model, self.format, self.options, self.caller = model, format, dict(options), caller
        self.originals: dict[str, Method | None] = {}
        self.implementation: str | None = None
        """The model's attention, if a quantised cache has had to change it."""
        self.is_installed = False
        self._start()

    @staticmethod
    def _refusal(model: Any, format: str, options: Options) -> str | None:
        if not hasattr(model, _PREPARE_CACHE) or model.config.is_encoder_decoder:
            return f"{type(model).__name__} is not a decoder-only model with generate()"
        return refusal(model, format, options)

    def _start(self) -> None:
        self.spare: tuple[tuple[Any, ...], StepCache] | None = None
        """The last call's cache, and what it was made for. New addresses would need a new CUDA graph."""
        self._prefill = Compiled(prefill, prefill_options(self.options))
        self._decode = compiled_step(decode, self.options)
        self._notices = Notices(f"opweld.accelerate: {type(self.model).__name__}.generate()")
        self._towers = Towers(self.options, self._notices)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles and allocates for itself."""
        return {name: vars(self)[name] for name in _STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "is_installed" not in state:  # Format version 1 names the class's methods too, and not the attention.
            own = {name: None if inspect.ismethod(method) else method for name, method in state["originals"].items()}
            state |= {"originals": own, "implementation": None, "is_installed": True}
        vars(self).update({name: state[name] for name in _STORED})
        self._start()

    def install(self) -> None:
        cuda_graphs_in_this_thread()  # Other threads then share this one's, which `torch.compiler.reset()` can reach.
        self.originals = {name: replace_method(self.model, name, method) for name, method in self._stand_ins().items()}
        self.model._opweld_generation, self.is_installed = self, True

    def uninstall(self) -> None:
        for name, method in self._stand_ins().items():
            restore_method(self.model, name, method, self.originals.get(name))
        if self.implementation and self.model.config._attn_implementation == attention.NAME:
            self.model.set_attn_implementation(self.implementation)
        del self.model._opweld_generation
        self.is_installed, self.spare = False, None

    def _stand_ins(self) -> dict[str, Method]:
        methods: dict[str, Method] = {"generate": self._generate, "forward": self._forward}
        methods[_PREPARE_CACHE] = self._prepare_cache
        return methods if makes_own_masks(self.model) else methods | {_MAKE_MASKS: self._padding_mask}

    def _original(self, name: str) -> Method:
        return original(self.model, name, self.originals.get(name))

    def try_the_cache(self) -> None:
        if self.format == "16-bit":
            self._empty_cache(self.format, batch=1)
            return
        previous = self.model.config._attn_implementation
        self.model.set_attn_implementation(attention.NAME)
        try:
            self._new_cache(self.format, batch=1)
        except Exception as error:
            self.model.set_attn_implementation(previous)
            if not isinstance(error, AttributeError | TypeError):
                raise
            raise ValueError(
                f"opweld.{self.caller}: {type(self.model).__name__} works on its cached keys and values itself, so its"
                ' cache must be "16-bit"'
            ) from error
        self.implementation = previous

    def _empty_cache(self, format: str, batch: int) -> StepCache:
        if compresses(self.model):
            return CompressedCache(self.model.config, batch, 1, self.model.device)
        return (IndexedCache if has_indexer(self.model.config) else StepCache)(self.model.config, 1, format)

    def _new_cache(self, format: str, batch: int) -> StepCache:
        """Has room for one token, which tells each layer its shapes and its device, and leaves the model as it was."""
        model = self.model
        with self._leaving_no_trace():
            cache = self._empty_cache(format, batch)
            tokens = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
            original(model, "forward", None)(input_ids=tokens, use_cache=True, **{CACHE_ARGUMENT: cache})
        return cache

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        model = self.model
        generator = torch.random.fork_rng([model.device] if model.device.type == "cuda" else [], model.training)
        with lasting_tensors(), attributes_restored(model), generator:
            yield

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        generate = self._original("generate")
        if not self.is_installed:
            return generate(*args, **kwargs)
        call = Call(not makes_own_masks(self.model), is_undisturbed=runs_no_callers_code(self.model, args, kwargs))
        return self._run(call, generate, args, kwargs)

    def _run(self, call: Call, generate: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`generate` runs transformers' loop once."""
        with turn(), gradient_hooks_set_aside(self.model), contextlib.ExitStack() as stack:
            stack.callback(_current.reset, _current.set((self.model, call, kwargs)))
            stack.enter_context(method_wrapped(self.model, "prepare_inputs_for_generation", call.prepare_inputs))
            stack.enter_context(fused_sampling(self.model, call.runs_on))
            stack.enter_context(media.prepared(self.model, self._towers, call, args, kwargs))
            if stopping.LATE_STOP.is_on:
                stack.enter_context(call.stop.watching())
            try:
                result = generate(*args, **kwargs)
            except stopping.Finished:
                result = call.sequences
                if call.stop.streamer is not None:
                    call.stop.streamer.end()
            return self._finish(call, result)

    def _finish(self, call: Call, result: Any) -> Any:
        cache = call.cache
        if cache is None:
            if not call.purpose:
                self._notices.give("a call is not accelerated, since it does not run transformers' own loop")
            return result
        if not call.has_stepped:
            self._notices.give("a call is not accelerated, since its cache or its forward was replaced")
        if call.keeps and call.sequences is not None:
            kept = cache.keep(call.kept, call.length)
            if isinstance(result, dict) and call.runs_on(result.get(CACHE_ARGUMENT)):
                result[CACHE_ARGUMENT] = kept
            try:
                cache.release(kept)
            except torch.OutOfMemoryError:  # There is no room for both, so the caller gets this memory.
                return result
        self.spare = (call.purpose, cache)
        return result

    def _prepare_cache(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        config, given = generation_config, model_kwargs.get(CACHE_ARGUMENT)
        self._original(_PREPARE_CACHE)(config, model_kwargs, generation_mode, batch_size, max_cache_length)
        model, call, arguments = _current.get() or (None, None, {})
        if call is None or model is not self.model or call.purpose:
            return
        kept = self._cache_to_keep(model_kwargs, is_given=given is not None)
        format, found = getattr(kept, "format", "16-bit"), survey(model)
        if format != self.format and kept is not None:
            self._notices.give(f"a call uses a {type(kept).__name__} as it is, and not the format {self.format!r}")
        batch = batch_size * max(config.num_beams or 1, config.num_return_sequences or 1)
        call.purpose = (batch, format, found.key, _autocast(model), _layer_count(model))
        reason = (
            self._refusal_of_call(config, generation_mode, arguments, model_kwargs, is_given=given is not None)
            or self._refusal(model, format, Options.parse(options=self.options))
            or found.obstacle
        )
        if not reason:
            cache = self._take_cache(call.purpose, model_kwargs)
            if not cache.is_in_use:
                reason = "the model leaves its cache aside, as with gradient checkpointing in train mode"
            elif len(cache.layers) > _layer_count(model):
                reason = "the model adds layers to its cache"
            elif given is not None and not cache.can_resume(given):
                reason = f"its {type(given).__name__} is not laid out as the model's own would be"
        if reason:
            self._notices.give(f"a call is not accelerated, since {reason}")
            return
        past = 0 if given is None else int(given.get_seq_length())
        call.limit = max(max_cache_length, past + (config.max_new_tokens or 1))
        cache.make_room(max(room_after(past, call.limit), config.max_cache_len or 0))
        cache.reset()
        if given is not None:
            cache.resume(given)
        call.kept = DynamicCache(config=model.config) if isinstance(kept, StaticCache) else kept
        call.keeps = given is not None or bool(config.return_dict_in_generate)
        is_unseen = self._is_unseen(arguments, found)
        if not is_unseen or (config.num_beams or 1) > 1:
            call.repeater = None
        if is_unseen and not call.keeps and model.device.type in stopping.DEVICES:
            # Past the trained length, one step more could overrun a table of positions, or change dynamic RoPE.
            trained = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
            call.stop_limit = min(config.max_length, trained or config.max_length)
        call.cache, call.length = cache, past
        call.steps = self._prefill.under(found.key), self._decode.under(found.key)
        model_kwargs[CACHE_ARGUMENT], config.disable_compile = cache, True

    def _refusal_of_call(
        self,
        config: GenerationConfig,
        mode: GenerationMode,
        arguments: Mapping[str, Any],
        model_kwargs: Mapping[str, Any],
        is_given: bool,
    ) -> str | None:
        return refusal_of_call(self.model, config, mode, arguments, model_kwargs.get(CACHE_ARGUMENT), is_given)

    def _cache_to_keep(self, model_kwargs: dict[str, Any], is_given: bool) -> Any:
        """Puts the format into a cache that transformers has just made, for calls that are not compiled too."""
        made = model_kwargs.get(CACHE_ARGUMENT)
        can_read = self.model.config._attn_implementation == attention.NAME
        is_default = type(made) in (DynamicCache, StaticCache) and not made.offloading  # type: ignore[union-attr]
        if self.format != "16-bit" and can_read and is_default and not is_given:
            kept = model_kwargs[CACHE_ARGUMENT] = GenerationCache(self.model.config, self.format)
            for ours, theirs in zip(kept.layers, made.layers, strict=True):  # type: ignore[union-attr]
                if type(ours) is type(theirs):  # An assistant's states have been told to record their past.
                    vars(ours).update(vars(theirs))
        return model_kwargs.get(CACHE_ARGUMENT)

    def _take_cache(self, purpose: tuple[Any, ...], model_kwargs: Mapping[str, Any]) -> StepCache:
        spare, self.spare = self.spare, None
        cache = spare[1] if spare and spare[0] == purpose else None
        del spare  # before another is allocated
        batch, format, *_ = purpose
        return self._new_cache(format, batch) if cache is None else cache

    def _is_unseen(self, arguments: Mapping[str, Any], found: Survey) -> bool:
        """Whether nobody can tell how steps are run: not by a hook, by dropout's draws, or by a loop of their own."""
        model, loss = self.model, vars(self.model).get("_opweld_loss")
        is_plain = self._runs_the_plain_loop() and not any(self.originals.values())
        is_outermost = stands_in(model, "forward", (loss or self)._forward)
        is_seen = found.is_observed or model.training or arguments.get("synced_gpus")
        return is_plain and is_outermost and not is_seen

    def _runs_the_plain_loop(self) -> bool:
        return type(self.model).generate is GenerationMixin.generate

    def _padding_mask(self, **arguments: Any) -> Any:
        """Leaves the making of the causal masks to the compiled step."""
        if isinstance(arguments.get(CACHE_ARGUMENT), StepCache):
            return arguments["attention_mask"]
        own = self.originals.get(_MAKE_MASKS) or getattr(type(self.model), _MAKE_MASKS, create_masks_for_generate)
        return own(**arguments)

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        forward, cache = self._original("forward"), inputs.get(CACHE_ARGUMENT)
        if isinstance(cache, StepCache) and not args and (current := _current.get()) and current[1].runs_on(cache):
            return media.step(self.model, current[1], forward, inputs, self._notices)
        return forward(*args, **inputs)


def default_format(model: Any) -> str:
    """That of the model's checkpoint, if it has one and the model can take it."""
    if not hasattr(model, "config") or not hasattr(model.config.get_text_config(decoder=True), cache_scales.ATTRIBUTE):
        return "16-bit"
    try:
        (trial := Generation(model, STATIC, {})).try_the_cache()
    except ValueError as reason:
        log.warning("%s. The checkpoint's KV-cache scales are not used", reason)
        return "16-bit"
    model.set_attn_implementation(trial.implementation)
    return STATIC


def _autocast(model: Any) -> torch.dtype | None:
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _layer_count(model: Any) -> int:
    return model.config.get_text_config(decoder=True).num_hidden_layers
