"""Triton's interpreter, with repairs to its private parts."""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.overrides import overridden

Kernel = TypeVar("Kernel")
Repair = Callable[..., Any]

_ARITHMETIC = ("create_fadd", "create_fsub", "create_fmul")
_NAMES = (
    *("InterpretedFunction.rewrite", "TensorHandle", "ReduceOps.min_max", "ReduceOps.sum", "ReduceOps.to_tensor"),
    *(f"InterpreterBuilder.{name}" for name in ("cast_impl", "create_dot", "create_splat", "get_fp32", *_ARITHMETIC)),
    *("_LangPatchScope.restore", "_LangPatchScope.set_attr", "_get_np_dtype", "_patch_lang", "_patch_lang_tensor"),
    "TritonSemantic.binary_op_sanitize_overflow_impl",
)
INTERPRETER = Feature(
    "running the kernels in Triton's interpreter",
    "CPU tensors run the references",
    "numpy:errstate",
    *(f"triton.runtime.interpreter:{name}" for name in _NAMES),
    on_request=True,
)

_stand_ins: dict[Callable[..., Any], Callable[..., Any]] = {}
# For the length of a launch, Triton swaps the builtins of its language for the whole process.
_one_at_a_time = threading.RLock()


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set now. Unlike Triton's own, opweld's kernels follow it after import too."""
    return triton.knobs.runtime.interpret and INTERPRETER.is_on


def interpreted_as(stand_in: Any) -> Callable[[Kernel], Kernel]:
    """Give a function that the interpreter cannot run, such as inline assembly or Gluon, a plain equivalent."""

    def register(function: Any) -> Any:
        _stand_ins[function.fn] = stand_in.fn
        return function

    return register


def interpret(kernel: Any, programs: int, arguments: Mapping[str, Any]) -> None:
    """Run a kernel in the interpreter, repaired for this launch alone so that it computes what a GPU does."""
    import numpy
    from triton.runtime import interpreter

    with _one_at_a_time, numpy.errstate(all="ignore"), ExitStack() as stack:
        for (owner, name), repair in _repairs().items():
            stack.enter_context(overridden(owner, name, repair))
        # The launch swaps the builtins that the kernel's module sees. Triton's own library reaches them another way.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        interpreter.InterpretedFunction(_stand_ins.get(kernel.fn, kernel.fn))[(programs,)](**arguments)


@functools.cache
def _repairs() -> dict[tuple[object, str], Repair]:
    """By what they replace, which each is given first.

    As shipped it computes on bfloat16 and FP8 as on integers, has no constants of them and truncates when it casts to
    them. It broadcasts a comparison of scalars in their dtype, sums a column in one long chain, raises for the argmax
    of NaNs, and on NumPy 2.4 cannot loop to a run-time bound. It builds its table of dtypes anew for each operation,
    and tests each integer result for overflow only to drop the answer.
    """
    import numpy
    from triton.runtime import interpreter

    builder, dtypes = interpreter.InterpreterBuilder, {}

    def rounding_cast(cast: Repair, self: Any, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle((source.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
        if source.dtype.scalar == tl.float8e4nv:
            values = torch.tensor(source.data).view(torch.float8_e4m3fn).float().numpy()
            source = interpreter.TensorHandle(values, tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def widening_dot(dot: Repair, self: Any, left: Any, right: Any, *rest: Any) -> Any:
        wide = tl.int32 if left.dtype.scalar.is_int() else tl.float32
        return dot(self, self.cast_impl(left, wide), self.cast_impl(right, wide), *rest)

    def widening(operation: Repair, self: Any, left: Any, right: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return operation(self, left, right)
        exact = operation(self, self.cast_impl(left, tl.float32), self.cast_impl(right, tl.float32))
        return self.cast_impl(exact, tl.bfloat16)

    def boolean_splat(splat: Repair, self: Any, target: Any, scalar: Any) -> Any:
        is_boolean = scalar.data.dtype == numpy.bool_
        return splat(self, target, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    def argmax(values: Any, **axes: Any) -> Any:
        return numpy.nan_to_num(values, nan=-numpy.inf, posinf=numpy.inf, neginf=-numpy.inf).argmax(**axes)

    def min_max(reduce: Repair, self: Any, values: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        return reduce(self, values, val_reduce_op, argmax if idx_reduce_op is numpy.nanargmax else idx_reduce_op)

    def pairwise_sum(_: Repair, self: Any, values: Any) -> Any:
        data = values.handle.data
        if self.axis is not None:  # NumPy adds in pairs only along a contiguous axis.
            data = numpy.ascontiguousarray(data.swapaxes(self.axis, -1)).swapaxes(self.axis, -1)
        return self.to_tensor(data.sum(self.axis, keepdims=self.keep_dims), values.dtype)

    def add_methods(patch_tensor: Repair, tensor: Any, scope: Any) -> None:
        """Triton takes them away again, with its own."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(builder, "get_bf16", lambda self, value: self.cast_impl(self.get_fp32(value), tl.bfloat16))

    @functools.cache
    def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
        return interpreter.InterpretedFunction(function).rewrite()

    def call(_: Repair, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return as_python(_stand_ins.get(self.fn, self.fn))(*args, **kwargs)

    def numpy_dtype(look_up: Repair, dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    def check_overflow(check: Repair, self: Any, *operands: Any) -> None:
        if self.builder.options.debug:
            check(self, *operands)

    return {
        **{(builder, name): widening for name in _ARITHMETIC},
        (builder, "cast_impl"): rounding_cast,
        (builder, "create_dot"): widening_dot,
        (builder, "create_splat"): boolean_splat,
        (interpreter.ReduceOps, "min_max"): min_max,
        (interpreter.ReduceOps, "sum"): pairwise_sum,
        (interpreter.InterpretedFunction, "__call__"): call,
        (triton.JITFunction, "__call__"): call,
        (interpreter.TritonSemantic, "binary_op_sanitize_overflow_impl"): check_overflow,
        (interpreter, "_get_np_dtype"): numpy_dtype,
        (interpreter, "_patch_lang_tensor"): add_methods,
    }
