"""What autograd keeps of an op's call, and how the op's formula gets it back by name."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Formula = Callable[..., Mapping[str, Tensor | None]]


class Gradient:
    """`Op.gradient` explains the parameters. Until it is defined, asking for any gradient is an error."""

    def __init__(self, op_name: str, names: Sequence[str], defaults: Sequence[Any]) -> None:
        self._op_name, self._names, self._defaults = op_name, names, defaults
        self.define(lambda call, *grads: {}, (), (), (), (), {})

    def define(
        self,
        formula: Formula,
        saves: Sequence[str],
        outputs: Sequence[str],
        constant_outputs: Sequence[str],
        shapes: Sequence[str],
        saves_for: Mapping[str, str],
    ) -> None:
        """Names become positions among the arguments and the outputs here, since `remember` runs in every call."""
        place = {name: position for position, name in enumerate((*self._names, *outputs))}
        needed_by = {saved: place[argument] for argument, saved in saves_for.items()}
        self._formula, self._saves = formula, saves
        self._saved = [(place[name], needed_by.get(name, place[name])) for name in saves]
        self._constant = [place[name] for name in constant_outputs]
        self._shapes = {f"{name}_shape": place[name] for name in shapes}

    def remember(self, ctx: Any, arguments: Sequence[Any], result: Any) -> None:
        # The dispatcher drops trailing arguments that equal their defaults.
        arguments = (*arguments, *self._defaults[len(arguments) :])
        values = (*arguments, *result) if isinstance(result, tuple) else (*arguments, result)
        named = zip(self._names, arguments, strict=True)
        ctx.settings = {name: value for name, value in named if not isinstance(value, Tensor)}
        for name, position in self._shapes.items():
            ctx.settings[name] = values[position].shape
        ctx.save_for_backward(*[None if values[user] is None else values[own] for own, user in self._saved])
        ctx.mark_non_differentiable(*[values[position] for position in self._constant])
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, needed: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        passed = self._names[: len(needed)]
        if all(grad is None for grad in grads):
            return [None] * len(passed)
        needs = {name for name, is_needed in zip(passed, needed, strict=True) if is_needed}
        saved = dict(zip(self._saves, ctx.saved_tensors, strict=True))
        gradients = self._formula(SimpleNamespace(**ctx.settings | saved, needs=needs), *grads)
        if missing := sorted(needs - gradients.keys()):
            raise RuntimeError(f"opweld.{self._op_name} has no gradient for {' or '.join(missing)}")
        return [gradients[name] if name in needs else None for name in passed]
