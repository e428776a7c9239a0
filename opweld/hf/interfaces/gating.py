"""Which gating of the kernels, if any, a module of experts computes. transformers has it as code, not as a setting.

A stand-in with the module's class and its settings is tried on numbers. So the answer depends on constants
alone, which can be cached and which Dynamo guards.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.graph_passes.compat.torch_internals import guard_scalar

# The options of `fused_moe`: activation, alpha, limit, up_offset and interleaved.
Gating = tuple[str, float, float | None, float, bool]
Settings = tuple[tuple[str, Any], ...]

_SETTINGS = ("alpha", "limit", "swiglu_alpha", "swiglu_limit", "approximate")


def gating_of(experts: torch.nn.Module, width: int) -> Gating | None:
    if "_apply_gate" in vars(experts):
        return None
    activation: Any = getattr(experts, "act_fn", None)
    if isinstance(activation, torch.nn.Module):
        return _constant(type(experts), _settings(experts), type(activation), _settings(activation), _fixed(width))
    return _constant(type(experts), _settings(experts), activation, (), _fixed(width))


def _settings(module: torch.nn.Module) -> Settings:
    found = [(name, getattr(module, name, None)) for name in _SETTINGS]
    return tuple((name, _fixed(value)) for name, value in found if isinstance(value, (int, float, str)))


def _fixed(value: Any) -> Any:
    """Under `dynamic=True`, numbers are symbols until they are guarded."""
    return value if isinstance(value, str) else guard_scalar(value)


@torch.compiler.assume_constant_result
def _constant(*description: Any) -> Gating | None:
    return _recognize(*description)


@functools.cache
def _recognize(kind: Any, settings: Settings, activation: Any, its_settings: Settings, width: int) -> Gating | None:
    stand_in = kind.__new__(kind)
    torch.nn.Module.__init__(stand_in)
    vars(stand_in).update(settings)
    try:
        stand_in.act_fn = activation() if isinstance(activation, type) else activation
        if its_settings:
            vars(stand_in.act_fn).update(its_settings)
        numbers = [float(value) for _, value in settings if type(value) in (int, float) and value > 0]
        return None if stand_in.state_dict() else _search(stand_in._apply_gate, numbers, width)
    except (AttributeError, TypeError):  # it needs more than the stand-in has
        return None


def _search(gate_and_multiply: Callable[[Tensor], Tensor], numbers: list[float], width: int) -> Gating | None:
    """Tries each gating that the numbers could make, on inputs from far below any limit to far above."""
    like: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    magnitudes = torch.logspace(-3, 6, 10, **like)[:, None]
    probe = magnitudes * torch.randn(10, 2 * width, generator=torch.Generator().manual_seed(0), **like)
    expected = gate_and_multiply(probe.clone()).double()
    for activation, alpha, limit, up_offset, interleaved in itertools.product(
        ("silu", "gelu", "gelu_tanh"), (1.0, *numbers), (None, *numbers), (0.0, 1.0), (False, True)
    ):
        gate, up = (probe[:, 0::2], probe[:, 1::2]) if interleaved else probe.chunk(2, -1)
        actual = gated_activation(gate, up, activation, alpha, limit, up_offset)
        if actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-6, atol=1e-12):
            return activation, alpha, limit, up_offset, interleaved
    return None
