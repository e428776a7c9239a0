"""Writes a program from steps that each have several spellings, and may spoil it.

A spoilt program has a near miss in place of a step, or a line between two steps that meddles with an earlier tensor.
"""

import itertools
import re
from dataclasses import dataclass

import torch

# The size that changes between the calls of a program that is compiled with `dynamic=True`.
VARYING = "T"

_MEDDLING = (
    "seen.append({0})",
    "seen.append({0}.transpose(0, -1))",
    "seen.append({0} * 2)",
    "{0} = {0}.detach()",
    "{0} = {0}.clone()",
    "{0} = {0}.bfloat16().to({0}.dtype)",
    "{0} = {0}.flip(0)",
    "{0}.copy_({0}.flip(-1))",
)
_WRITES = {
    True: (
        "seen.append({0}.mul_(0.5))",
        "{0}[0] *= -0.5",
        "{0}.transpose(0, -1)[-1].add_(0.5)",
        "{0}.detach().mul_(0.5)",
    ),
    False: ("{0}[0] = 0", "{0}[-1] = -1", "{0}.transpose(0, -1)[0].fill_(1)", "{0}.sub_(1)", "{0}[0] += 1"),
}
_MODES = ("torch.no_grad()", "torch.autocast(device, torch.float16)")


@dataclass(frozen=True)
class Integers:
    """An input's axes, and the bounds of its values. Each bound is an expression in the sizes."""

    axes: str
    low: str
    high: str


@dataclass(frozen=True)
class _Step:
    names: str
    spellings: tuple
    misses: tuple


class Writer:
    """`pick(*options)` makes every choice."""

    def __init__(self, pick):
        self.pick = pick
        self.dtype = pick(torch.float32, torch.float32, torch.float16)
        self.grad, self.dynamic = pick(False, True), pick(False, False, True)
        self.sizes, self.inputs, self.frozen, self.steps = {}, {}, set(), []

    def size(self, **options):
        """Either all sizes take their first option, which are alike so that a wrong axis still runs, or any."""
        alike = self.pick(True, False)
        self.sizes = {name: sizes[0] if alike else self.pick(*sizes) for name, sizes in options.items()}

    def given(self, frozen="", **inputs):
        """The program's arguments, by the sizes of their axes. Those named in `frozen` never need a gradient."""
        self.inputs, self.frozen = inputs, set(frozen.split())

    def step(self, names, *spellings, misses=()):
        self.steps.append(_Step(names, spellings, misses))

    def arguments(self, device, longer=0):
        sizes = self.sizes | {VARYING: self.sizes[VARYING] + longer}
        made = []
        for name, kind in self.inputs.items():
            shape = [eval(axis, {}, sizes) for axis in getattr(kind, "axes", kind).split()]
            if isinstance(kind, Integers):
                made.append(torch.randint(eval(kind.low, {}, sizes), eval(kind.high, {}, sizes), shape).to(device))
            else:
                values = (torch.randn(shape) / 2).to(device, self.dtype)
                made.append(values.requires_grad_(self.grad and name not in self.frozen))
        return made

    def source(self, spoilings):
        """The source of `program`, which returns `out` and whatever a meddler has `seen`."""
        lines = [self._line(step, step.spellings) for step in self.steps]
        for _ in range(spoilings):
            self._spoil(lines)
        axes = {name: getattr(kind, "axes", kind).split() for name, kind in self.inputs.items()}
        varying = next(name for name in axes if VARYING in axes[name])
        sizes = self.sizes | {VARYING: f"{varying}.shape[{axes[varying].index(VARYING)}]"}
        prelude = [f"{', '.join(sizes)}, = {', '.join(map(str, sizes.values()))},", "seen = []"]
        # Like a module's parameters, the inputs with no varying axis keep their shapes.
        fixed = [name for name in axes if axes[name] and VARYING not in axes[name]]
        prelude += [f"assert {name}.shape == ({', '.join(axes[name])},)" for name in fixed]
        body = "\n".join([*prelude, *lines, "return out, seen"]).replace("\n", "\n    ")
        return f"def program({', '.join(self.inputs)}):\n    {body}\n"

    def _line(self, step, options):
        return f"{step.names} = {self.pick(*options)}" if step.names else self.pick(*options)

    def _spoil(self, lines):
        way = self.pick("miss", "miss", "miss", "write", "write", "meddle", "meddle", "mode")
        at = self.pick(*(at for at, step in enumerate(self.steps) if step.misses or way != "miss"))
        if way == "miss":
            lines[at] = self._line(self.steps[at], self.steps[at].misses)
            return
        if way == "mode":
            lines[at] = f"with {self.pick(*_MODES)}:\n" + re.sub("^", "    ", lines[at], flags=re.MULTILINE)
            return
        made = [re.findall(r"\w+", step.names) for step in self.steps[: at + 1]]
        victim = self.pick(*self.pick(made[-1] or self.inputs, [*self.inputs, *itertools.chain(*made)]))
        if way == "meddle":
            line = self.pick(*_MEDDLING)
        else:
            floats, integers = self.pick(*_WRITES[True]), self.pick(*_WRITES[False])
            # A copy made afterwards hides the write from a matcher that looks only at the tensor that it reads.
            line = f"if {{0}}.is_floating_point(): {floats}\nelse: {integers}" + self.pick("", "\n{0} = {0}.clone()")
        lines[at] += "\n" + line.format(victim)
