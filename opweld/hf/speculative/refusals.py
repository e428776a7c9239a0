"""The models and prompts that speculation would get wrong, each refused with its reason."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks
from opweld.fake_impls.speculation import MAX_DRAFTS
from opweld.hf.cache import EmptyLayer, Layer, QuantizedLayer, StepCache
from opweld.hf.generation import Generation
from opweld.hf.generation.refusals import compresses, rope_that_follows_the_length
from opweld.hf.models import prompt_length
from opweld.hf.speculative.mtp import MTPHead
from opweld.hf.speculative.settings import check_count, checks

_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def check_pair(model: Any, drafter: Any, drafts: int, format: str, options: Mapping[str, Any]) -> None:
    check_count("drafts", drafts, least=1)
    checks.between("drafts", drafts, 1, MAX_DRAFTS)
    target = check_decoder(model, format, options)
    if isinstance(drafter, MTPHead):
        drafter.check_fits(model)
    elif drafter is not None:
        check_decoder(drafter, "16-bit", options)
        own, needed = (_text_config(each).vocab_size for each in (drafter, model))
        if own != needed:
            raise checks.refuse("the drafter's vocabulary", own, f"the model's, {needed}")
    target.try_the_cache()  # last, since a quantised cache changes the model


def check_call(model: Any, drafter: Any, input_ids: Tensor, mask: Tensor | None, new_tokens: int) -> None:
    for name, tensor in (("the drafter", drafter), ("input_ids", input_ids), ("attention_mask", mask)):
        if tensor is not None and tensor.device != model.device:
            raise checks.refuse(name, f"on {tensor.device}", f"on {model.device}, like the model")
    if torch.is_autocast_enabled(model.device.type):
        raise ValueError("opweld.speculate: autocast is not supported: convert the model and the drafter instead")
    if isinstance(drafter, MTPHead):
        checks.dtype("the MTP head", drafter.dtype, (model.dtype,))
    on_device = Checks(checks.op, model.device)
    on_device.tensor("input_ids", input_ids, INDICES, ("batch", "tokens"))
    on_device.tensor("attention_mask", mask, (*INDICES, torch.bool), input_ids.shape)
    if not input_ids.numel():
        raise checks.refuse("input_ids", "empty", "one token or more")
    for token in input_ids.aminmax():
        checks.between("a token of input_ids", int(token), 0, _text_config(model).vocab_size - 1)
    if mask is not None and not mask[:, -1].all():
        raise checks.refuse("the end of an attention_mask's row", 0, "1: pad prompts on the left")
    for each in (model,) if drafter is None or isinstance(drafter, MTPHead) else (model, drafter):
        prompt_length(each.config, input_ids.shape[1], input_ids.shape[1], spare=new_tokens)


def check_decoder(model: Any, format: str, options: Mapping[str, Any]) -> Generation:
    """A model needs all that `accelerate` needs, and must not mind tokens that are later taken back."""
    generation = Generation(model, format, options, caller="speculate")
    if compresses(model):
        raise ValueError(f"opweld.speculate: the cache of {type(model).__name__} cannot be rolled back")
    kinds = {type(layer) for layer in StepCache(model.config, 1, format).layers}
    config, name = _text_config(model), type(model).__name__
    if kinds - {EmptyLayer, Layer, QuantizedLayer} and config.model_type not in _HYBRIDS:
        raise ValueError(f"opweld.speculate: {name} has states, and only those of {', '.join(_HYBRIDS)} roll back")
    if not getattr(config, "is_causal", True):
        raise ValueError(f"opweld.speculate: {name} is not causal, so a draft would change the tokens before it")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError(f"opweld.speculate: {name} does not take position_ids")
    if kind := rope_that_follows_the_length(model):
        raise ValueError(f"opweld.speculate: drafts would change the frequencies of {name}'s {kind} RoPE")
    return generation


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)
