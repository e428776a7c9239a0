"""The models and calls that cannot generate from opweld's caches, each with its reason."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import DynamicCache, GenerationConfig, StaticCache
from transformers.generation.configuration_utils import GenerationMode

from opweld.graph_passes import policy
from opweld.graph_passes.options import Options
from opweld.hf import delta_nets
from opweld.hf.deepseek_v4 import stand_ins as deepseek_v4
from opweld.hf.deepseek_v4.cache import CompressedCache
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.interfaces import attention
from opweld.hf.kept_cache import GenerationCache

_DENSE_MASK_IMPLEMENTATIONS = ("sdpa", "eager", attention.NAME)
_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)


def refusal(model: Any, format: str, options: Options) -> str | None:
    name = type(model).__name__
    if compresses(model):
        if format != "16-bit":
            return f'{name} compresses its keys itself, so its cache must be "16-bit"'
        reason = policy.DISABLED if deepseek_v4.KIND in options.disabled else deepseek_v4.refusal(model.base_model)
        if reason:
            return f"{name} needs {deepseek_v4.KIND}, which is declined: {reason}"
    # GPT-Neo, for one, would take the whole cache for filled.
    elif not (model._can_compile_fullgraph or _has_hybrid_layers(model.config)):
        return f"transformers does not support a static cache for {name}"
    if (implementation := model.config._attn_implementation) not in _DENSE_MASK_IMPLEMENTATIONS:
        allowed = " or ".join(map(repr, _DENSE_MASK_IMPLEMENTATIONS))
        return f"attn_implementation is {implementation!r}, but must be {allowed}"
    if format != "16-bit" and (makes_own_masks(model) or not getattr(model.config, "is_causal", True)):
        return f'{name} may look ahead, so its cache must be "16-bit"'
    return None


def refusal_of_call(
    model: Any, config: GenerationConfig, mode: GenerationMode, arguments: Mapping[str, Any], cache: Any, is_given: bool
) -> str | None:
    if mode not in _MODES or config.is_assistant:
        return f"it is part of {GenerationMode.ASSISTED_GENERATION.value if config.is_assistant else mode.value}"
    if arguments.get("custom_generate"):
        return "it has a custom_generate"
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name):
            return f"it has {name}=True"
    # TRL's trainers set it for every rollout, against transformers' own compiling, and tag the model.
    if config.disable_compile and ("disable_compile" in arguments or "trl" not in (model.model_tags or ())):
        return "it has disable_compile=True"
    if cache is None and cache_argument_of(model) != CACHE_ARGUMENT:
        return "this release of transformers passes the model's cache as cache_params, and a newer one is needed"
    if cache is None or config.use_cache is False:
        return "it has use_cache=False"
    if getattr(cache, "offloading", False):
        return "its cache is offloaded"
    if type(cache) not in (DynamicCache, GenerationCache, CompressedCache if is_given else StaticCache):
        return f"it has a {type(cache).__name__}"
    return None


def rope_that_follows_the_length(model: Any) -> str | None:
    """Its type. Such frequencies depend on the largest position in a call."""
    ropes = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    kinds = (rope.get("rope_type") for rope in (ropes, *ropes.values()) if isinstance(rope, dict))
    return next((kind for kind in kinds if kind in ("dynamic", "longrope")), None)


def _has_hybrid_layers(config: Any) -> bool:
    """transformers denies these a static cache only for the states beside their keys, which `StepCache` holds."""
    return "hybrid" in (getattr(config, "layer_types", None) or ()) and delta_nets.is_used_by(config)


def compresses(model: Any) -> bool:
    return model.config.model_type == "deepseek_v4"


def makes_own_masks(model: Any) -> bool:
    """Nemotron-H's and Falcon-H1's method only makes ahead of time the masks that their `forward` would make."""
    make = getattr(type(model), "create_masks_for_generate", None)
    return make is not None and not (_ignores_other_inputs(make) and delta_nets.is_used_by(model.config))


def _ignores_other_inputs(make: Any) -> bool:
    plain = {"config", "inputs_embeds", "attention_mask", "position_ids", CACHE_ARGUMENT, "_"}
    return inspect.signature(make).parameters.keys() <= plain


def cache_argument_of(model: Any) -> str:
    """In older releases, a model without attention has a name of its own for it."""
    names = inspect.signature(type(model).forward).parameters
    return "cache_params" if "cache_params" in names and CACHE_ARGUMENT not in names else CACHE_ARGUMENT
