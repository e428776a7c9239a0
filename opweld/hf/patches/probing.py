"""Whether a model's function computes a loop, judged by its results on the loop's probes."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.backends import mkldnn

from opweld.hf.patches.functions import Function
from opweld.hf.patches.loop import Call, Loop

BOUNDARIES = ("cu_seqlens", "seq_idx")

_LEAST_TOLERANCE = 1e-4

log = logging.getLogger("opweld")


def could_be(function: Function, loop: Loop) -> bool:
    """Whether it takes the loop's operands, in any order, and needs nothing that the loop does not know."""
    names = own_names(function, loop)
    others = set(function.parameters) - names.keys()
    return set(loop.operands) <= set(names.values()) and others <= function.defaults.keys()


def own_names(function: Function, loop: Loop) -> dict[str, str]:
    """The loop's name for each parameter that it knows."""
    names = {name: loop.spellings.get(name, name) for name in function.parameters}
    return {name: own for name, own in names.items() if own in loop.operands or own in loop.settings}


def computes(function: Function, loop: Loop, packed: bool = False) -> bool:
    """With `packed`, the function is also given boundaries, which it must ignore."""
    names, generator = own_names(function, loop), torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    bounds = torch.tensor([0, 1, 2], device="cpu")
    code = function.chosen if packed else function.torch_code
    boundaries = {"cu_seqlens": bounds, "seq_idx": bounds[None]} if packed else {}
    # oneDNN may multiply in 16 bits, after `torch.set_float32_matmul_precision`.
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        mkldnn.flags(enabled=False, allow_tf32=None),
        torch.random.fork_rng(devices=[]),
    ):
        for probe in loop.probes(draw):
            given = {own: probe[own] if own in probe else loop.settings[own] for own in names.values()}
            ours, theirs, tolerance = _copied(given), _copied(given), _tolerance(given)
            expected = loop.run({**loop.settings, **ours, **dict.fromkeys(BOUNDARIES)})
            try:
                actual = code(**{name: theirs[own] for name, own in names.items()}, **boundaries)
                torch.testing.assert_close(
                    (actual, _tensors(theirs)), (expected, _tensors(ours)), rtol=tolerance, atol=tolerance
                )
            except Exception:  # Any function with such parameters is tried, and may raise anything.
                log.debug("%s does not compute %s", function.name, loop.name, exc_info=True)
                return False
    return True


def _copied(call: Call) -> Call:
    """What each side writes to its arguments is compared too. An expanded tensor stays so, and cannot be written."""
    return {name: x.clone() if isinstance(x, Tensor) and 0 not in x.stride() else x for name, x in call.items()}


def _tensors(call: Call) -> Mapping[str, Tensor]:
    return {name: x for name, x in call.items() if isinstance(x, Tensor)}


def _tolerance(call: Call) -> float:
    roundings = (torch.finfo(x.dtype).eps for x in _tensors(call).values() if x.is_floating_point())
    return max(_LEAST_TOLERANCE, 4 * max(roundings))
