"""Calls a compiled program again, on values for which the algebra of real numbers fails and on indices that stray."""

import contextlib
import random

import pytest
import torch

from tests.graph_passes.fuzz.referee import Unspecified, opinions
from tests.graph_passes.harness import TOLERANCES, observe

_INPUTS_A_KIND = 3
# How many times the spread of eager's own results ours may differ by.
_SPREADS = 4


def _with_one(value):
    return lambda x: x.flatten().index_fill(0, torch.randint(x.numel(), (1,)), value).view(x.shape)


FINITE = {
    "values that saturate": lambda x: x * 40,
    "values whose exponentials overflow": lambda x: x * 400,
    "values whose squares overflow": lambda x: x * torch.finfo(x.dtype).max ** 0.75,
    "values whose squares vanish": lambda x: x * torch.finfo(x.dtype).tiny ** 0.75,
    "values of many sizes": lambda x: (x * 10 ** (6 * torch.rand(x.shape) - 3)).to(x.dtype),
}
NOT_FINITE = {f"a {value}": _with_one(value) for value in (torch.nan, torch.inf, -torch.inf)}
STRAY = {f"an index of {value}": _with_one(value) for value in (-1, -99, 99)}


def _changed(arguments, kinds, floats, seed):
    """For each kind, the arguments with such values in one of them, several times over."""
    names = [name for name, x in arguments.items() if x.is_floating_point() == floats]
    for kind, change in kinds.items():
        for name in random.Random(seed + kind).sample(names, min(len(names), _INPUTS_A_KIND)):
            changed = change(arguments[name].detach()).requires_grad_(arguments[name].requires_grad)
            yield kind, name, list((arguments | {name: changed}).values())


def _moved(arguments, device):
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in arguments]


def _assert_agree(ours, eagers, precision, keeps_nan, on_cpu):
    """`eagers` has a list of tensors for each opinion. An entry counts if they all find it finite, or all NaN.

    A NaN must be the CPU's too: on a GPU, torch's RMS norm makes one of an infinity's whole row, at some widths only.
    """
    columns = [torch.stack([x.detach().cpu().double() for x in each]) for each in zip(ours, *eagers, strict=True)]
    finite = [column[:, column[1:].isfinite().all(0)] for column in columns]
    floor = 0.01 * max(
        (x[1].norm() for x, like in zip(finite, ours, strict=True) if like.is_floating_point()), default=0
    )
    for position, (like, column, entries) in enumerate(zip(ours, columns, finite, strict=True)):
        error, *spreads = (entries[[0, *range(2, len(entries))]] - entries[1]).norm(dim=1)
        allowed = _SPREADS * max(spreads)
        if like.is_floating_point():
            info = torch.finfo(precision)
            allowed += max(TOLERANCES[like.dtype], TOLERANCES[precision]) * max(entries[1].norm(), floor, info.tiny)
        assert error <= allowed, f"tensor {position} is off by {error:.1e}, and may be by {allowed:.1e}"
        is_nan = column[1:].isnan().all(0) & on_cpu[position].isnan().cpu()
        assert not (keeps_nan and column[0][is_nan].isfinite().any()), f"tensor {position} lost a NaN"


def _assert_behaves(compiled, program, arguments, precision, note, *, keeps_nan, gradients, on_cpu=None):
    eagers, ours = opinions(program, arguments, precision), observe(compiled, arguments)
    for part, what in enumerate(("outputs", "arguments", "gradients")[: 2 + gradients]):
        try:
            checks = (precision, keeps_nan and what != "gradients", (on_cpu or eagers)[0][part])
            _assert_agree(ours[part], [each[part] for each in eagers], *checks)
        except AssertionError as error:
            error.add_note(f"among the {what}, with {note}")
            raise


def try_extremes(compiled, program_on, arguments, device, precision, seed, *, skips_work, coarse_gradients):
    """The named `arguments` are on the CPU.

    A site that `skips_work` may be finite where eager multiplies a NaN by zero. Gradients are compared on finite
    values, unless they are `coarse_gradients`: attention's start from a rounded log-sum-exp.
    """
    program, on_cpu = program_on(device), program_on("cpu")
    for kind, name, changed in _changed(arguments, FINITE | NOT_FINITE, True, seed):
        is_finite = kind in FINITE
        checks = {"keeps_nan": not is_finite and not skips_work, "gradients": is_finite and not coarse_gradients}
        with contextlib.suppress(Unspecified):
            if device != "cpu":  # The referee's verdict comes first, where a bad index does no harm.
                checks["on_cpu"] = opinions(on_cpu, changed, precision)
            _assert_behaves(compiled, program, _moved(changed, device), precision, f"{kind} in {name}", **checks)


def try_stray_indices(compiled, program, arguments, precision, seed):
    """Where eager fails, so must the compiled program. For the CPU, as a failed assertion ends a GPU's context."""
    for kind, name, changed in _changed(arguments, STRAY, False, seed):
        try:
            observe(program, changed)
        except (IndexError, RuntimeError):
            with pytest.raises((IndexError, RuntimeError)):
                observe(compiled, changed)
        else:
            with contextlib.suppress(Unspecified):
                note = f"{kind} in {name}"
                _assert_behaves(compiled, program, changed, precision, note, keeps_nan=False, gradients=True)
