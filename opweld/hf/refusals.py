"""The models that cannot generate from opweld's caches, each with its reason."""

from typing import Any

from opweld.graph_passes import policy
from opweld.graph_passes.options import Options
from opweld.hf import attention
from opweld.hf.deepseek_v4 import stand_ins as deepseek_v4

_DENSE_MASK_IMPLEMENTATIONS = ("sdpa", "eager", attention.NAME)


def refusal(model: Any, format: str, options: Options) -> str | None:
    name = type(model).__name__
    if not hasattr(model, "_prepare_cache_for_generation") or model.config.is_encoder_decoder:
        return f"{name} is not a decoder-only model with generate()"
    if compresses(model):
        if format != "16-bit":
            return f'{name} compresses its keys itself, so its cache must be "16-bit"'
        reason = policy.DISABLED if deepseek_v4.KIND in options.disabled else deepseek_v4.refusal(model.base_model)
        if reason:
            return f"{name} needs {deepseek_v4.KIND}, which is declined: {reason}"
    elif not model._can_compile_fullgraph:  # GPT-Neo, for one, would take the whole cache for filled
        return f"transformers does not support a static cache for {name}"
    if (implementation := model.config._attn_implementation) not in _DENSE_MASK_IMPLEMENTATIONS:
        allowed = " or ".join(map(repr, _DENSE_MASK_IMPLEMENTATIONS))
        return f"attn_implementation is {implementation!r}, but must be {allowed}"
    if format != "16-bit" and (makes_own_masks(model) or not getattr(model.config, "is_causal", True)):
        return f'{name} may look ahead, so its cache must be "16-bit"'
    return None


def compresses(model: Any) -> bool:
    return model.config.model_type == "deepseek_v4"


def makes_own_masks(model: Any) -> bool:
    return hasattr(type(model), "create_masks_for_generate")
