"""Layers whose keys and values are a linear function of what they cache, as in multi-head latent attention (MLA)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from opweld.engine.layout import Heads, Latents
from opweld.fake_impls.flash import MAX_HEAD_SIZE
from opweld.fake_impls.sparse import MOST_CHANNELS, MOST_ROPE_CHANNELS
from opweld.hf.interfaces.attention import Call
from opweld.quantized_modules import QuantizedLinear

# Of the 2-norm, in units of the dtype's precision. TF32 has that of float16.
_TOLERANCE = 2
# transformers' name for the method that makes keys and values of latents and their rotary channels.
_EXPAND = "expand_kv"
_puts_off = ContextVar("puts_off", default=False)


class NotAbsorbed(Exception):
    """Why a layer's keys and values must be kept as it expands them."""


@dataclass(frozen=True)
class Unexpanded:
    """Stands for keys or values. A model that does more with them than to cache and attend raises, and is refused."""

    latents: Tensor


def expanders(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), _EXPAND) and _EXPAND not in vars(module)]


@contextmanager
def expansion_put_off(modules: Sequence[nn.Module]) -> Iterator[None]:
    """For layers that would cache their latents expanded. In this block and thread the cache gets them as they are."""
    token = _puts_off.set(True)
    for module in modules:
        vars(module)[_EXPAND] = MethodType(_expand_unless_put_off, module)
    try:
        yield
    finally:
        _puts_off.reset(token)
        for module in modules:
            vars(module).pop(_EXPAND, None)


@torch.compiler.assume_constant_result
def _is_put_off() -> bool:
    return _puts_off.get()


def _expand_unless_put_off(module: nn.Module, latents: Tensor, rotary: Tensor) -> Any:
    if _is_put_off():
        return Unexpanded(latents), Unexpanded(rotary)
    return getattr(type(module), _EXPAND)(module, latents, rotary)


def expanded(call: Call) -> Call:
    """Makes up for what was put off."""
    key, value = call.key, cast(Any, call.value)
    if isinstance(key, Unexpanded):
        key, value = getattr(type(call.module), _EXPAND)(call.module, key.latents, value.latents)
        return Call(call.module, call.query, key, value, *call[4:])
    return call


def up_projections(layer: nn.Module, latent_size: int, call: Call) -> tuple[Tensor, Tensor]:
    """Each head's matrices for its keys and its values. A dense layer's are views, and others last for this call."""
    _, heads, _, value_size = call.value.shape
    dtype, is_plain = call.value.dtype, "forward" not in vars(layer)
    if is_plain and type(layer) is QuantizedLinear:
        weight = layer.dequantize(dtype)
    elif is_plain and type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
        weight = layer.weight
    else:  # Whatever adapters and formats it has, a linear layer makes its own matrix of the identity.
        weight = layer(torch.eye(latent_size, dtype=dtype, device=call.value.device)).T
    by_head = weight.to(dtype).unflatten(0, (heads, -1))
    return by_head[:, :-value_size], by_head[:, -value_size:]


def find_latents(call: Call, latents: Tensor, rotary: Tensor) -> tuple[Heads, Latents]:
    """Checks that the call's keys and values are what `paged_mla` would make of those two. Raises `NotAbsorbed`."""
    (_, heads, _, key_size), value_size = call.key.shape, call.value.shape[3]
    latent_size, rotary_size, dtype = latents.shape[3], rotary.shape[3], call.value.dtype
    if call.softcap or call.sinks is not None or call.query.shape[1] != heads:
        raise NotAbsorbed("it has a softcap, sinks or grouped heads")
    fits = latent_size <= MOST_CHANNELS and max(key_size, value_size) <= MAX_HEAD_SIZE
    if not (fits and 0 < rotary_size <= min(MOST_ROPE_CHANNELS, key_size - 1)):
        raise NotAbsorbed("there is no kernel for its sizes")
    sizes = (latent_size, heads * (key_size - rotary_size + value_size))
    for name, layer in call.module.named_children():
        has_sizes = (getattr(layer, "in_features", None), getattr(layer, "out_features", None)) == sizes
        # An adapter that is off now may be turned on later.
        if not has_sizes or any(isinstance(getattr(part, "bias", None), Tensor) for part in layer.modules()):
            continue
        with torch.autocast(latents.device.type, dtype) if dtype != latents.dtype else nullcontext():  # as in the call
            matrices = up_projections(layer, latent_size, call)
        own, values = (latents.float() @ each.float().mT for each in matrices)
        parts = (call.key[..., :-rotary_size], own), (call.key[..., -rotary_size:], rotary), (call.value, values)
        if all(_is_close(actual, expected, dtype) for actual, expected in parts):
            return Heads(1, latent_size, rotary_size, dtype), Latents(heads, name)
    raise NotAbsorbed("no linear layer of its own, without a bias, makes them from its latents")


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    precision = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    return bool((actual.float() - expected.float()).norm() <= _TOLERANCE * precision * actual.float().norm())
