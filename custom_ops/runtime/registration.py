"""Turn a fake implementation, a reference and a kernel launcher into one `torch.ops.opweld` op."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from opweld.custom_ops.runtime.call_site import CallSite
from opweld.custom_ops.runtime.devices import bind_context
from opweld.custom_ops.runtime.gradient import Formula, Gradient
from opweld.custom_ops.runtime.interpreter_internals import interpreting
from opweld.custom_ops.runtime.launch import launches_are_intercepted
from opweld.custom_ops.runtime.replay import Replays
from opweld.custom_ops.runtime.torch_internals import (
    LEAN_REGISTRATION,
    OpOverload,
    autograd_kernel,
    dispatcher_is_observed,
    hidden_from_dynamo,
    with_autograd,
)

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: list["Op"] = []


@functools.cache
def _library_of(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


class Op:
    """Registers an op as `torch.ops.<namespace>.<name>`. Calling this object calls the op.

    `fake` gives the name and the schema. It checks the arguments and allocates the outputs, and then
    `launcher(outputs, *arguments)` or `reference(*arguments)` fills them. What a launcher does may depend on nothing
    but the call's shapes, strides, dtypes, alignment and scalars, since later calls replay its launches.
    Both write to the arguments named in `mutates` themselves.
    """

    def __init__(
        self,
        fake: Callable[..., Any],
        reference: Callable[..., Any],
        launcher: Callable[..., None],
        mutates: Sequence[str] = (),
        namespace: str = "opweld",
    ) -> None:
        self.name, self.fake, self.reference, self.launcher = fake.__name__, fake, reference, launcher
        self.mutates = mutates
        self.formula: Callable[..., Any] | None = None
        library = _library_of(namespace)
        parameters = inspect.signature(fake).parameters
        self._names = tuple(parameters)
        self._defaults = tuple(parameter.default for parameter in parameters.values())
        self.replays = Replays(self._compute)
        schema, full_name = torch.library.infer_schema(fake, mutates_args=mutates), f"{namespace}::{self.name}"
        self._gradient = gradient = Gradient(self.name, self._names, self._defaults)
        is_lean = LEAN_REGISTRATION.is_on and not mutates
        if is_lean:
            library.define(self.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
            run = hidden_from_dynamo(lambda *arguments: self._run(*arguments))
            library.impl(self.name, run, "CompositeExplicitAutograd")
            torch.library.register_fake(full_name, fake, lib=library)
        else:  # This also counts the versions of what is written, and refuses to differentiate a write.
            torch.library.custom_op(full_name, self._run, mutates_args=mutates, schema=schema).register_fake(fake)
        self.overload: OpOverload = getattr(getattr(torch.ops, namespace), self.name).default
        # For generated code, which can reach the overload with no import. The names are in compile caches.
        self.overload.direct = self._run_directly
        self.overload.call_site = functools.partial(CallSite, self._run_directly, self.replays.settled)
        if is_lean:
            kernel = autograd_kernel(self.overload, gradient.remember, gradient.differentiate)
            library.impl(self.name, kernel, "Autograd", with_keyset=True)
        elif not mutates:
            torch.library.register_autograd(
                full_name,
                lambda ctx, *grads: tuple(gradient.differentiate(ctx, ctx.needs_input_grad, grads)),
                setup_context=lambda ctx, inputs, output: gradient.remember(ctx, inputs, output),
            )
        OPS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        return self.overload(*arguments)

    def named(self, *arguments: Any, **named: Any) -> dict[str, Any]:
        """All the arguments of a call by name, in order, with the defaults filled in."""
        defaults = dict(zip(self._names, self._defaults, strict=True))
        return defaults | dict(zip(self._names, arguments, strict=False)) | named

    def _run_directly(self, *arguments: Any, **named: Any) -> Any:
        if named:
            given = len(arguments)
            arguments += tuple(map(named.get, self._names[given:], self._defaults[given:]))
        return self.overload(*arguments) if dispatcher_is_observed() else self._run(*arguments)

    def _run(self, *arguments: Any) -> Any:
        device = arguments[0].device
        if _has_kernels(device) and not launches_are_intercepted():
            bind_context(device)
            return self.replays(arguments)
        return self._compute(arguments)

    def _compute(self, arguments: Sequence[Any]) -> Any:
        # The dispatcher drops trailing arguments that equal their defaults.
        arguments = (*arguments, *self._defaults[len(arguments) :])
        outputs = self.fake(*arguments)
        if _has_kernels(arguments[0].device) and not any(map(_is_float64, (*arguments, *as_tuple(outputs)))):
            self.launcher(outputs, *arguments)
            return outputs
        with torch.autocast(arguments[0].device.type, enabled=False):
            results = self.reference(*arguments)
        for output, result in zip(as_tuple(outputs), as_tuple(results), strict=True):
            if result is not None:
                output.copy_(result)
        return outputs

    def gradient(
        self,
        saves: Sequence[str] = (),
        outputs: Sequence[str] = (),
        constant_outputs: Sequence[str] = (),
        shapes: Sequence[str] = (),
        saves_for: Mapping[str, str] | None = None,
    ) -> Callable[[Formula], Formula]:
        """Register `formula(call, *output_gradients)`, which returns gradients by argument name.

        `call` holds the arguments that are not tensors, the tensors named in `saves` (`outputs` names the results),
        `x_shape` for each `x` in `shapes`, and `needs`, the arguments that need a gradient. An unused output's
        gradient is None. Asking for a gradient that the formula leaves out is an error. `saves_for` maps an
        optional argument to one of `saves`, which is None in a call without it.
        """

        def register(formula: Formula) -> Formula:
            self.formula = formula
            self._gradient.define(formula, saves, outputs, constant_outputs, shapes, saves_for or {})
            return formula

        return register


def composite(function: Function, name: str | None = None, schema: str | None = None) -> Function:
    """Register a function of other ops as an op. Autograd and tracing see through it."""
    name = name or function.__name__
    _library_of("opweld").define(name + (schema or torch.library.infer_schema(function, mutates_args=())))
    _library_of("opweld").impl(name, function, "CompositeImplicitAutograd")
    return function


def reference_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Differentiate a reference, so that each op is specified once. Inputs and gradients may be None."""

    def differentiate() -> tuple[Tensor | None, ...]:
        leaves = [None if tensor is None else tensor.detach().clone().requires_grad_() for tensor in inputs]
        results = zip(as_tuple(function(*leaves)), grads, strict=False)
        outputs, cotangents = zip(
            *((out, grad.to(out.dtype)) for out, grad in results if grad is not None), strict=True
        )
        given = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(outputs, given, cotangents, materialize_grads=True))
        return tuple(None if leaf is None else next(found) for leaf in leaves)

    return with_autograd(differentiate)


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def _is_float64(value: Any) -> bool:
    return (value.dtype if isinstance(value, Tensor) else value) is torch.float64


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
