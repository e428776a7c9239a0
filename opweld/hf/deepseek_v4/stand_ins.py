"""The wrappers of DeepSeek-V4's methods. Eager calls and other backends run transformers' own code.

The model's `forward` decides for all its layers, since they share their masks. It tells them by passing a `Reach`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opweld.graph_passes import capture
from opweld.hf.deepseek_v4 import MODELING, hyper, obstacles, trial
from opweld.hf.deepseek_v4.attention import attend
from opweld.hf.deepseek_v4.cache import CompressedCache
from opweld.hf.deepseek_v4.reach import MASK_NAME, Reach, cache_in, tokens_in, with_reach
from opweld.hf.layer_options import LAYER_OPTIONS

Method = Callable[..., Any]

KIND, _HYPER_KIND = "sparse_attention", "hyper_connection"
_OTHER_CODE = "transformers' code does not compute what the ops do"


def stand_in(modeling: ModuleType) -> None:
    wrappers: dict[str, Callable[[Method], Method]] = {
        "DeepseekV4Model": _model_forward,
        "DeepseekV4Attention": functools.partial(_attention_forward, modeling),
        **{name: functools.partial(_hyper_forward, name) for name in hyper.BY_CLASS},
    }
    classes = {getattr(modeling, name): wrap for name, wrap in wrappers.items() if hasattr(modeling, name)}
    # All are made before any is put in place, since the model's wrapper is of no use without its layers'.
    methods = {kind: functools.wraps(kind.forward)(wrap(kind.forward)) for kind, wrap in classes.items()}
    for kind, method in methods.items():
        kind.forward = method


def refusal(decoder: Any) -> str | None:
    """Why no call of this model can run on the ops."""
    return _OTHER_CODE if trial.skips_padding() is None else obstacles.in_model(decoder)


def _parameters(forward: Method) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _model_forward(original: Method) -> Method:
    parameters = _parameters(original)
    cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(parameters, args, strict=False)) | kwargs
        if tokens_in(call) is None or not _runs_on_ops(self, call):
            return original(self, *args, **kwargs)
        if is_new := obstacles.makes_cache(self, call):
            tokens = tokens_in(call)
            call[cache_argument] = CompressedCache(self.config, tokens.shape[0], tokens.shape[1], tokens.device)
        outputs = original(self, **with_reach(call, self.config, _skips_padding()))
        if is_new:
            call[cache_argument].is_kept = True
        elif isinstance(cache := cache_in(call), CompressedCache) and not cache.is_kept:
            cache.tie_sizes()
        return outputs

    return forward


def _runs_on_ops(decoder: Any, call: dict[str, Any]) -> bool:
    if isinstance(cache_in(call), CompressedCache):
        if reason := obstacles.in_call(decoder, call):
            raise ValueError(f"opweld: the cache of a compiled DeepSeek-V4 cannot serve this call: {reason}")
        return True
    if not torch.compiler.is_dynamo_compiling():
        return _has_layers_compiled(tokens_in(call).device) and not (
            refusal(decoder) or obstacles.in_call(decoder, call)
        )
    if not capture.is_for_us():
        return False
    # The trial comes first, since other code may lack the attributes that the obstacles read.
    misfit = (obstacles.in_model(decoder) or obstacles.in_call(decoder, call)) if _is_known() else _OTHER_CODE
    return _captures(tokens_in(call).device, misfit, decoder.config.num_hidden_layers)


def _has_layers_compiled(device: torch.device) -> bool:
    """One by one, as `accelerate` does for training."""
    if (options := LAYER_OPTIONS.get()) is None or KIND in options.disabled:
        return False
    return options.policy == "always" or not options.unfit_hardware(device)


def _attention_forward(modeling: ModuleType, original: Method) -> Method:
    parameters = _parameters(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(parameters, args, strict=False)) | kwargs
        mask = call.get("attention_mask")
        reach = mask.get(MASK_NAME) if isinstance(mask, dict) else mask
        if torch.compiler.is_dynamo_compiling() and capture.is_for_us():
            _report_layer(next(self.parameters()).device, isinstance(reach, Reach))
        if not isinstance(reach, Reach):
            return original(self, *args, **kwargs)
        x, tables = call["hidden_states"], call["position_embeddings"][self.rope_layer_type]
        return attend(self, x, tables, call["position_ids"], reach, modeling.apply_rotary_pos_emb), None

    return forward


def _hyper_forward(class_name: str, original: Method) -> Method:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and capture.is_for_us():
            streams, *others = *args, *kwargs.values()
            is_known = not others and _has_known_gates(class_name)
            misfit = obstacles.in_hyper_connection(self, streams) if is_known else _OTHER_CODE
            if _captures_gates(class_name, streams.device, misfit):
                return hyper.BY_CLASS[class_name](self, streams)
        return original(self, *args, **kwargs)

    return forward


@torch.compiler.assume_constant_result
def _captures_gates(class_name: str, device: torch.device, misfit: str | None) -> bool:
    if captured := capture.captures(_HYPER_KIND, _source(class_name), device, lambda: misfit):
        capture.count(_HYPER_KIND)
    return captured


@torch.compiler.assume_constant_result
def _has_known_gates(class_name: str) -> bool:
    return trial.has_the_same_gates(class_name)


@torch.compiler.assume_constant_result
def _is_known() -> bool:
    return trial.skips_padding() is not None


@torch.compiler.assume_constant_result
def _skips_padding() -> bool:
    return bool(trial.skips_padding())


@torch.compiler.assume_constant_result
def _captures(device: torch.device, misfit: str | None, layers: int) -> bool:
    return capture.captures(KIND, _source("DeepseekV4Attention"), device, lambda: misfit, sites=layers)


@torch.compiler.assume_constant_result
def _report_layer(device: torch.device, runs_on_ops: bool) -> bool:
    """A layer that is compiled by itself has had no say in its mask."""
    if runs_on_ops:
        capture.count(KIND)
    elif not capture.has_declined(KIND):
        capture.captures(KIND, _source("DeepseekV4Attention"), device, lambda: obstacles.APART)
    return runs_on_ops


def _source(class_name: str) -> str:
    kind = getattr(sys.modules[MODELING], class_name, None)
    return capture.source_of(kind and inspect.unwrap(kind.forward))
