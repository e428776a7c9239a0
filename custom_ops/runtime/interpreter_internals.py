"""Triton's interpreter, with repairs to its private parts."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl

Kernel = TypeVar("Kernel")

_stand_ins: dict[Callable[..., Any], Callable[..., Any]] = {}


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set now. Unlike Triton's own, opweld's kernels follow it after import too."""
    return triton.knobs.runtime.interpret


def interpreted_as(stand_in: Any) -> Callable[[Kernel], Kernel]:
    """Give a function that the interpreter cannot run, such as inline assembly or Gluon, a plain equivalent."""

    def register(function: Any) -> Any:
        _stand_ins[function.fn] = stand_in.fn
        return function

    return register


def interpret(kernel: Any, programs: int, arguments: Mapping[str, Any]) -> None:
    """Run a kernel in the interpreter, repaired for the length of this launch so that it computes what a GPU does.

    As shipped it computes on bfloat16 as on integers, has no constants of it and truncates when it casts to it. It
    broadcasts a comparison of scalars in their dtype, sums a column in one long chain, raises for the argmax of NaNs,
    and on NumPy 2.4 cannot loop to a run-time bound.
    """
    from unittest import mock

    import numpy
    import triton.experimental.gluon.language  # First imported by the launch, it would keep the swapped builtins.
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast, dot, splat = builder.cast_impl, builder.create_dot, builder.create_splat
    patch_tensor = interpreter._patch_lang_tensor

    def rounding_cast(self: Any, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle((source.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def widening_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, rounding_cast(self, left, tl.float32), rounding_cast(self, right, tl.float32), *rest)

    def widening(operation: Callable[..., Any]) -> Callable[..., Any]:
        def operate(self: Any, left: Any, right: Any) -> Any:
            if left.dtype.scalar != tl.bfloat16:
                return operation(self, left, right)
            exact = operation(self, rounding_cast(self, left, tl.float32), rounding_cast(self, right, tl.float32))
            return rounding_cast(self, exact, tl.bfloat16)

        return operate

    def bfloat16_constant(self: Any, value: float) -> Any:
        return rounding_cast(self, self.get_fp32(value), tl.bfloat16)

    def boolean_splat(self: Any, target: Any, scalar: Any) -> Any:
        is_boolean = scalar.data.dtype == numpy.bool_
        return splat(self, target, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    def argmax(values: Any, **axes: Any) -> Any:
        return numpy.nan_to_num(values, nan=-numpy.inf, posinf=numpy.inf, neginf=-numpy.inf).argmax(**axes)

    def pairwise_sum(self: Any, values: Any) -> Any:
        data = values.handle.data
        if self.axis is not None:  # NumPy adds in pairs only along a contiguous axis.
            data = numpy.ascontiguousarray(data.swapaxes(self.axis, -1)).swapaxes(self.axis, -1)
        return self.to_tensor(data.sum(self.axis, keepdims=self.keep_dims), values.dtype)

    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @functools.cache
    def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
        return interpreter.InterpretedFunction(_stand_ins.get(function, function)).rewrite()

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return as_python(self.fn)(*args, **kwargs)

    with ExitStack() as repairs:
        _spare_needless_work(repairs)
        repairs.enter_context(numpy.errstate(all="ignore"))
        arithmetic = ("create_fadd", "create_fsub", "create_fmul")
        methods: dict[str, Any] = {name: widening(getattr(builder, name)) for name in arithmetic}
        methods |= {"cast_impl": rounding_cast, "create_dot": widening_dot, "create_splat": boolean_splat}
        repairs.enter_context(mock.patch.multiple(builder, create=True, get_bf16=bfloat16_constant, **methods))
        repairs.enter_context(mock.patch.object(numpy, "nanargmax", argmax))
        repairs.enter_context(mock.patch.object(interpreter.ReduceOps, "sum", pairwise_sum))
        repairs.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_index_too))
        for function_type in (triton.JITFunction, interpreter.InterpretedFunction):
            repairs.enter_context(mock.patch.object(function_type, "__call__", call))
        # The launch swaps the builtins that the kernel's module sees. Triton's own library reaches them another way.
        repairs.callback(interpreter._patch_lang(tl.sum.fn).restore)
        interpreter.InterpretedFunction(_stand_ins.get(kernel.fn, kernel.fn))[(programs,)](**arguments)


def _spare_needless_work(patches: ExitStack) -> None:
    """The interpreter builds its table of dtypes anew for each operation, and tests each integer result for overflow
    only to drop the answer."""
    from unittest import mock

    from triton.runtime import interpreter

    builder, look_up, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patches.enter_context(mock.patch.object(builder, "options", options))
    patches.enter_context(mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype))
