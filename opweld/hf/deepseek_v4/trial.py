"""Tries the stand-ins against transformers' own code, on a tiny model, before they take its place."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.backends import mkldnn

from opweld.hf.deepseek_v4 import MODELING, hyper, obstacles
from opweld.hf.deepseek_v4.reach import with_reach
from opweld.hf.layer_options import LAYER_OPTIONS

_LENGTH, _HIDDEN = 14, 16
_SIGNS_OF_OTHER_CODE = (AssertionError, AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError)
_CONFIG = {
    "vocab_size": 4,
    "hidden_size": _HIDDEN,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    "sliding_window": 3,
    "num_attention_heads": 2,
    "head_dim": 8,
    "partial_rotary_factor": 0.5,
    "q_lora_rank": 8,
    "o_groups": 2,
    "o_lora_rank": 4,
    "index_n_heads": 32,  # With few, all are often negative, and scores tie at zero.
    "index_head_dim": 8,
    "index_topk": 2,
    "n_routed_experts": 1,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 4,
    "hc_sinkhorn_iters": 2,
    "hc_eps": 0.01,
    "rms_norm_eps": 0.02,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
}


def skips_padding() -> bool | None:
    """The argument with which `with_reach` gives transformers' results, or None if neither does."""
    return _skips_padding(_code())


@functools.cache
def _skips_padding(code: Hashable) -> bool | None:
    with suppress(*_SIGNS_OF_OTHER_CODE), _tiny_decoder() as decoder:
        obstacles.in_model(decoder)
        obstacles.in_call(decoder, {"inputs_embeds": torch.zeros(1, 1, _HIDDEN)})
        for skips in (True, False):
            if all(_agree(functools.partial(_both_ways, decoder, call, skips)) for call in _calls()):
                return skips
    return None


def has_the_same_gates(class_name: str) -> bool:
    return _has_the_same_gates(class_name, _code())


@functools.cache
def _has_the_same_gates(class_name: str, code: Hashable) -> bool:
    with suppress(*_SIGNS_OF_OTHER_CODE), _tiny_decoder() as decoder:
        module = next(module for module in decoder.modules() if type(module).__name__ == class_name)
        streams = torch.randn(2, 3, decoder.config.hc_mult, _HIDDEN).float()
        obstacles.in_hyper_connection(module, streams)
        return _agree(lambda: (hyper.BY_CLASS[class_name](module, streams), module(streams)))
    return False


def _both_ways(decoder: Any, call: dict[str, Any], skips: bool) -> tuple[Tensor, Tensor]:
    return decoder(**with_reach(call, decoder.config, skips))[0], decoder(**call)[0]


def _calls() -> Iterator[dict[str, Any]]:
    """With padding on either side, and packed."""
    call, steps = {"inputs_embeds": torch.randn(2, _LENGTH, _HIDDEN).float(), "use_cache": False}, torch.arange(_LENGTH)
    yield call | {"attention_mask": torch.stack((steps >= 3, steps < 9)).long()}
    yield call | {"position_ids": torch.stack((steps % 9, steps + 5))}


def _agree(results: Callable[[], tuple[Any, Any]]) -> bool:
    try:
        torch.testing.assert_close(*results(), rtol=1e-3, atol=1e-3)
    except _SIGNS_OF_OTHER_CODE:
        return False
    return True


@contextmanager
def _tiny_decoder() -> Iterator[Any]:
    """In float32 on the CPU, whatever the caller's modes. oneDNN may multiply in 16 bits."""
    modeling = sys.modules[MODELING]
    with (
        _without_layer_options(),
        torch.device("cpu"),
        torch.random.fork_rng(devices=()),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        torch.default_generator.manual_seed(0)
        decoder = modeling.DeepseekV4Model(modeling.DeepseekV4Config(**_CONFIG)).float().eval()
        for parameter in decoder.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        yield decoder


@contextmanager
def _without_layer_options() -> Iterator[None]:
    """With them, the call that is to run transformers' code would ask for this trial."""
    token = LAYER_OPTIONS.set(None)
    try:
        yield
    finally:
        LAYER_OPTIONS.reset(token)


def _code() -> Hashable:
    """The modeling module's functions and methods, so that a patch of any leads to a new trial."""
    members = list(vars(sys.modules[MODELING]).values())
    classes = [member for member in members if inspect.isclass(member) and member.__module__ == MODELING]
    return tuple(filter(inspect.isfunction, (*members, *(item for kind in classes for item in vars(kind).values()))))
