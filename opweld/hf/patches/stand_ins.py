"""Stands in for a model's loop, so that the backend gets one op where Dynamo would unroll it anew for each length.

A function is wrapped, whatever its name, if it takes a loop's operands. It is tried on the loop's probes when the op is
first wanted, and never at import. Eager calls and other backends run the function itself.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from opweld.graph_passes import capture
from opweld.hf import delta_nets
from opweld.hf.patches import delta_rule, probing, ssm
from opweld.hf.patches.functions import Code, Function, functions_of
from opweld.hf.patches.loop import Loop
from opweld.hf.patches.probing import BOUNDARIES

LOOPS: tuple[Loop, ...] = (*delta_rule.LOOPS, *ssm.LOOPS)

_CONVOLUTION = "causal_conv1d_fn"


class _Site:
    """A function, and the loops that its parameters allow."""

    def __init__(self, function: Function, loops: Sequence[Loop]) -> None:
        self.function, self.loops = function, tuple(loops)

    @functools.cached_property
    def found(self) -> int | None:
        """Which of them it computes."""
        return next((index for index, loop in enumerate(self.loops) if probing.computes(self.function, loop)), None)

    @functools.cached_property
    def ignores_boundaries(self) -> bool:
        return self.found is not None and probing.computes(self.function, self.loops[self.found], packed=True)

    def obstacle(self, unknown: tuple[str, ...]) -> str | None:
        """`unknown` are the call's arguments that the loop has no name for, and that are not at their defaults."""
        if self.found is None:
            return f"the model's function does not compute {self.loops[0].name}"
        read = [name for name in unknown if name in self.function.parameters or self.function.reads_other_keywords]
        return f"the model's function is given {' and '.join(read)}, which opweld does not know" if read else None


# Dynamo passes only constants to a function whose result is constant, so a site goes by its place here.
_sites: list[_Site] = []


def stand_in(module: ModuleType) -> None:
    """Wraps the functions of a modeling module that may be loops."""
    functions = {function.name: function for function in functions_of(module)}
    fitting = ((each, [loop for loop in LOOPS if probing.could_be(each, loop)]) for each in functions.values())
    sites = [_Site(function, loops) for function, loops in fitting if loops]
    for site in sites:
        _sites.append(site)
        site.function.replace(functools.partial(_loop_stand_in, len(_sites) - 1))
    if sites:
        delta_nets.MODULES[module.__name__] = lambda: any(site.found is not None for site in sites)
        if _CONVOLUTION in functions:
            functions[_CONVOLUTION].replace(_convolution_stand_in)


def _loop_stand_in(number: int, code: Code, skipped: int) -> Code:
    function, loops = _sites[number].function, _sites[number].loops
    parameters, defaults = function.parameters, function.defaults
    namings = tuple(probing.own_names(function, loop) for loop in loops)
    states = tuple({x for loop, names in zip(loops, namings, strict=True) for x in names if names[x] == loop.state})

    @functools.wraps(code)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip(parameters, args[skipped:], strict=False)) | kwargs
        is_for_cache = any(given.get(name) is not None and not isinstance(given[name], Tensor) for name in states)
        if not (is_for_cache or (torch.compiler.is_dynamo_compiling() and capture.is_for_us())):
            return code(*args, **kwargs)
        loop, names = loops[_found(number)], namings[_found(number)]
        call = {**loop.settings, **{own: given[name] for name, own in names.items()}}
        unknown = tuple(
            name
            for name, value in given.items()
            if name not in names and name not in BOUNDARIES and not _is_default(value, name, defaults)
        )
        if is_for_cache:
            if obstacle := _obstacle(number, unknown):
                raise ValueError(f"opweld: {obstacle}")
            return loop.run_by_cache(call)
        device = call[loop.operands[0]].device
        call |= {name: given.get(name) if _packs(number, device) else None for name in BOUNDARIES}
        packed = any(given.get(name) is not None for name in BOUNDARIES)
        misfit = _obstacle(number, unknown) or _subclass_among(call) or loop.misfit(call)
        return loop.run(call) if _captures(number, device, misfit, packed) else code(*args, **kwargs)

    return stand_in


def _convolution_stand_in(code: Code, skipped: int) -> Code:
    @functools.wraps(code)
    def convolution(*args: Any, **kwargs: Any) -> Any:
        if len(args) > skipped and not isinstance(args[skipped], Tensor):  # from a cache that runs it itself
            return args[skipped](*args[skipped + 1 :], **kwargs)
        return code(*args, **kwargs)

    return convolution


def _is_default(value: Any, name: str, defaults: dict[str, Any]) -> bool:
    return name in defaults and not isinstance(value, Tensor) and value == defaults[name]


def _subclass_among(call: dict[str, Any]) -> str | None:
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in call.values() if isinstance(x, Tensor))
    return None if is_plain else "it works on a tensor subclass"


@torch.compiler.assume_constant_result
def _found(number: int) -> int:
    """The first loop stands for a function that computes none, whose calls `_obstacle` then turns away."""
    return _sites[number].found or 0


@torch.compiler.assume_constant_result
def _obstacle(number: int, unknown: tuple[str, ...]) -> str | None:
    return _sites[number].obstacle(unknown)


@torch.compiler.assume_constant_result
def _packs(number: int, device: torch.device) -> bool:
    """Only the packages of kernels keep packed sequences apart, and they do not run on a CPU."""
    return _sites[number].function.runs_package and device.type != "cpu"


@torch.compiler.assume_constant_result
def _captures(number: int, device: torch.device, misfit: str | None, packed: bool) -> bool:
    site = _sites[number]

    def obstacle() -> str | None:
        # Without the package, older releases run packed sequences together and newer ones raise.
        if not misfit and packed and not _packs(number, device) and not site.ignores_boundaries:
            return "the model's function does not take packed sequences"
        return misfit

    kind = site.loops[_found(number)].kind
    is_captured = capture.captures(kind, capture.source_of(site.function.torch_code), device, obstacle)
    if is_captured and kind in capture.KINDS:
        capture.count(kind)
    return is_captured
