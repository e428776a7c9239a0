"""`attn_implementation="opweld"`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from opweld import functional
from opweld.fake_impls.kv_cache import MAX_HEAD_SIZE
from opweld.functional.kv_cache import KVCache, cache_attention, visible_range
from opweld.graph_passes.compat.torch_internals import statically_known_true
from opweld.graph_passes.policy import FEW_QUERIES

NAME = "opweld"
PAGED = "opweld_cache"
"""The keyword by which the engine's cache gets from the model's `forward` to its attention."""

# Uncompiled, finding the filled part of a cache takes a handful of launches, which is longer than reading this much.
_KEYS_WORTH_SKIPPING = 16384


@dataclass
class Stored:
    """What a quantised layer of a cache hands to attention, for both its keys and its values."""

    cache: KVCache
    length: Tensor | None
    """None if the cache is full."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f'opweld: only attn_implementation="{NAME}" reads a quantised cache; it has no {name}')


class Call(NamedTuple):
    module: torch.nn.Module
    query: Tensor
    key: Any
    value: Tensor
    mask: Tensor | None
    scale: float | None
    softcap: float | None
    is_causal: bool | None
    position_bias: Tensor | None
    others: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.others.get("s_aux", self.others.get("sinks"))

    @property
    def indices(self) -> Tensor | None:
        """The keys that an indexer has chosen for each query."""
        return self.others.get("indices")


def make_mask(*, config: Any = None, **arguments: Any) -> Tensor | None:
    """SDPA's mask, or eager's for a model that may add it to scores of its own."""
    takes_booleans = config is not None and _supports_sdpa(config.model_type)
    return (sdpa_mask if takes_booleans else eager_mask)(config=config, **arguments)


@torch.compiler.assume_constant_result
def _supports_sdpa(model_type: str) -> bool:
    if model_type not in transformers.CONFIG_MAPPING:
        return False
    model_class: Any = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    return getattr(model_class, "_supports_sdpa", False) and model_class._can_set_attn_implementation()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Stored,
    value: Any,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attention by transformers' interface: [B, heads, S, D] in, and [B, S, heads, D] out, with no weights."""
    _check(module, dropout if isinstance(key, Stored) else 0.0, others)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if (paged := others.get(PAGED)) is not None:
        call = Call(module, query, key, value, attention_mask, scaling, softcap, is_causal, position_bias, others)
        return paged.layers[module.layer_idx].attend(call), None
    # As with SDPA, a missing mask stands for the causal one, under which a single query sees every key.
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    mask = _with_bias(_hiding_unlisted(attention_mask, others.get("indices"), key), position_bias)
    sinks = others.get("s_aux", others.get("sinks"))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or 0.0, "sinks": sinks}
    if isinstance(key, Stored):
        window_left = (others.get("sliding_window") or 0) - 1
        out: Any = key.cache.attend(query, key.length, causal=is_causal, window_left=window_left, mask=mask, **options)
    elif not dropout and _is_decode_step(query, key, value, mask, sinks):
        if mask is not None and (torch.compiler.is_compiling() or key.shape[2] >= _KEYS_WORTH_SKIPPING):
            options["starts"], options["lengths"] = visible_range(mask, key.shape[2])
        out, _ = cache_attention(query, key, value, causal=causal, bottom_right=False, mask=mask, **options)
    else:
        out = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, enable_gqa=True, **options
        )
    return out.transpose(1, 2), None


def _check(module: torch.nn.Module, dropout_on_cache: float, others: dict[str, Any]) -> None:
    refusal = f'attn_implementation="{NAME}" cannot run {type(module).__name__}'
    if dropout_on_cache:
        raise ValueError(f"{refusal} on a quantised cache with a dropout of {dropout_on_cache}: call model.eval()")
    if others.get("output_attentions"):
        raise ValueError(f'{refusal} with output_attentions=True: only "eager" has the weights')
    if others.get("block_indices") is not None:
        raise ValueError(f"{refusal}, whose attention is sparse by blocks")


def _hiding_unlisted(mask: Tensor | None, indices: Tensor | None, key: Any) -> Tensor | None:
    """`indices` are [B, S, n], and one that is no key's position is padding."""
    if indices is None:
        return mask
    count = key.shape[2]
    places = indices.where((indices >= 0) & (indices < count), count).long()
    listed = indices.new_zeros((*indices.shape[:2], count + 1), dtype=torch.bool).scatter(2, places, True)
    listed = listed[:, None, :, :count]
    if mask is None or mask.dtype == torch.bool:
        return listed if mask is None else mask & listed
    return mask.where(listed, torch.finfo(mask.dtype).min)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    # Finite as in transformers, so that a row which is hidden wholly attends to all keys.
    return bias.where(mask, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask


def _is_decode_step(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Any) -> bool:
    """Whether `cache_attention` applies, which has no gradient and neither casts nor broadcasts."""
    operands = (query, key, value, mask, sinks)
    trains = torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands)
    alike = query.dtype == key.dtype == value.dtype and query.dim() == key.dim() == 4 and len(query) == len(key)
    plain = alike and (mask is None or mask.dim() == 4) and not torch.is_autocast_enabled(query.device.type)
    fits = statically_known_true(query.shape[2] <= FEW_QUERIES) and max(key.shape[-1], value.shape[-1]) <= MAX_HEAD_SIZE
    return fits and plain and not trains


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
