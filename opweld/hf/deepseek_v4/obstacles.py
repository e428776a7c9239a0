"""Why the ops cannot stand in for a model's code. Dynamo traces these functions, and so guards what they read."""

from typing import Any

import torch
from torch import Tensor, nn

from opweld.fake_impls.hyper_connections import MAX_ITERATIONS, MAX_STREAMS
from opweld.fake_impls.indexer import MOST_SELECTED
from opweld.fake_impls.sparse import MOST_CHANNELS
from opweld.graph_passes.compat.torch_internals import has_hooks
from opweld.graph_passes.policy import NEEDS_GRADIENT
from opweld.hf.deepseek_v4 import MODELING
from opweld.hf.deepseek_v4.cache import CompressedCache
from opweld.hf.deepseek_v4.reach import cache_in, tokens_in

APART = "it is traced apart from its model, which has made a dense mask for it"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def in_call(decoder: Any, call: dict[str, Any]) -> str | None:
    tokens, mask, cache = tokens_in(call), call.get("attention_mask"), cache_in(call)
    resumes = isinstance(cache, CompressedCache)
    if resumes and _checkpoints(decoder):
        return "it has gradient checkpointing, which would write to the cache twice"
    if any(layer.self_attn.training and layer.self_attn.attention_dropout > 0 for layer in decoder.layers):
        return "it has dropout"
    if call.get("output_attentions", decoder.config.output_attentions):
        return "its weights are returned"
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        return "it is given a dense mask, and not a padding mask"
    if mask is not None and (len(mask) != len(tokens) or not (resumes or mask.shape[1] == tokens.shape[1])):
        return "its padding mask is not of the shape of its tokens"
    if not resumes and cache is not None:
        return "it is given transformers' own cache (pass none, or generate through opweld.accelerate)"
    return None


def makes_cache(decoder: Any, call: dict[str, Any]) -> bool:
    wanted = decoder.config.use_cache if call.get("use_cache") is None else call["use_cache"]
    return wanted and cache_in(call) is None and not _checkpoints(decoder)


def suits_the_op(compressor: Any, tokens: Tensor) -> bool:
    """That has no gradient, and takes the weights of the two projections in place of calling them."""
    projections = (compressor.kv_proj, compressor.gate_proj)
    return all(map(_is_plain_linear, projections)) and not _needs_gradient(compressor, tokens)


def in_hyper_connection(module: Any, streams: Tensor) -> str | None:
    if _needs_gradient(module, streams):
        return NEEDS_GRADIENT
    if not all(map(_is_plain, (streams, *module.parameters()))):
        return "it works in float64, or on a tensor subclass"
    if not _is_untouched(module.input_norm):
        return "its norm is hooked or replaced"
    if module.hc_mult > MAX_STREAMS or not 1 <= getattr(module, "hc_sinkhorn_iters", 1) <= MAX_ITERATIONS:
        return f"the ops take up to {MAX_STREAMS} streams, and from 1 to {MAX_ITERATIONS} iterations"
    return None


def _needs_gradient(module: nn.Module, operand: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (operand, *module.parameters()))


def _checkpoints(decoder: Any) -> bool:
    return decoder.training and decoder.gradient_checkpointing


def in_model(decoder: Any) -> str | None:
    config = decoder.config
    if config._attn_implementation not in ("eager", "opweld") or not getattr(config, "is_causal", True):
        return "its attention is not transformers' causal attention"
    if max(config.head_dim, config.index_head_dim) > MOST_CHANNELS or config.index_topk > MOST_SELECTED:
        return f"the ops take heads of up to {MOST_CHANNELS} channels, and choose up to {MOST_SELECTED} entries"
    for layer in decoder.layers:
        if reason := _in_layer(layer.self_attn, decoder.layers[0].self_attn.sinks.device):
            return reason
    return None


def _in_layer(attention: Any, device: torch.device) -> str | None:
    if not _is_stock(attention):
        return "an attention layer is not transformers' own"
    if attention.sinks.dtype not in _DTYPES:
        return f"there is no {attention.sinks.dtype} kernel"
    if attention.sinks.device != device:
        return "its layers are on different devices"
    indexer = getattr(attention.compressor, "indexer", None)
    for compressor in (attention.compressor, indexer):
        if compressor is not None and not _can_be_bypassed(compressor):
            return "a part of a compressor is hooked or replaced"
    if indexer is not None and not _is_untouched(indexer.scorer):
        return "an indexer's scorer is hooked or replaced"
    return None


def _can_be_bypassed(compressor: Any) -> bool:
    """A hook on a projection would see the tokens padded, and in another order."""
    projections = (*compressor.kv_proj.modules(), *compressor.gate_proj.modules())
    return all(map(_is_untouched, (compressor, compressor.kv_norm))) and not any(map(has_hooks, projections))


def _is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and module.bias is None and _is_plain(module.weight)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__ == MODELING


def _is_untouched(module: nn.Module) -> bool:
    """Whether nobody would miss the module's being called."""
    return _is_stock(module) and not has_hooks(module)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in _DTYPES
