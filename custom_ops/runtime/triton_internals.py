"""The private Triton APIs: repairs to its interpreter, relaunching, and compiling for a card that is not there."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from opweld.custom_ops.runtime.torch_internals import current_stream_handle

Kernel = TypeVar("Kernel")

_stand_ins: dict[Callable[..., Any], Callable[..., Any]] = {}


def interpreting() -> bool:
    """Whether TRITON_INTERPRET is set now. Unlike Triton's own, opweld's kernels follow it after import too."""
    return triton.knobs.runtime.interpret


def interpreted_as(stand_in: Any) -> Callable[[Kernel], Kernel]:
    """Give a device function that the interpreter cannot run, such as inline assembly, a plain equivalent."""

    def register(function: Any) -> Any:
        _stand_ins[function.fn] = stand_in.fn
        return function

    return register


def interpret(kernel: Any, programs: int, arguments: Mapping[str, Any]) -> None:
    """Run a kernel in the interpreter, repaired for the length of this launch so that it computes what a GPU does.

    As shipped it multiplies bfloat16 tiles as integers, truncates when it casts to bfloat16, and on NumPy 2.4 cannot
    loop to a run-time bound.
    """
    from unittest import mock

    import numpy
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def rounding_cast(self: Any, source: Any, target: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle((source.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    def widening_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, rounding_cast(self, left, tl.float32), rounding_cast(self, right, tl.float32), *rest)

    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @functools.cache
    def as_python(function: Callable[..., Any]) -> Callable[..., Any]:
        return interpreter.InterpretedFunction(_stand_ins.get(function, function)).rewrite()

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return as_python(self.fn)(*args, **kwargs)

    with ExitStack() as repairs:
        repairs.enter_context(numpy.errstate(all="ignore"))
        repairs.enter_context(mock.patch.multiple(builder, cast_impl=rounding_cast, create_dot=widening_dot))
        repairs.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_index_too))
        for function_type in (triton.JITFunction, interpreter.InterpretedFunction):
            repairs.enter_context(mock.patch.object(function_type, "__call__", call))
        # The launch swaps the builtins that the kernel's module sees. Triton's own library reaches them another way.
        repairs.callback(interpreter._patch_lang(tl.sum.fn).restore)
        interpreter.InterpretedFunction(kernel.fn)[(programs,)](**arguments)


def relauncher(compiled: Any, programs: int, device_index: int) -> Callable[..., None]:
    """Launches a compiled kernel on the current stream, given all its arguments by position."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    run_with_hooks, settings = compiled[programs, 1, 1], triton.knobs.runtime

    def relaunch(*values: Any) -> None:
        if getattr(settings.launch_enter_hook, "calls", True):  # A profiler is listening.
            run_with_hooks(*values)
        else:
            run(programs, 1, 1, current_stream_handle(device_index), function, metadata, None, None, None, *values)

    return relaunch


class Resources(NamedTuple):
    shared_memory: int
    registers: int
    spilled_bytes: int


def compile_offline(kernel: Any, capability: int, arguments: Mapping[str, Any]) -> Any:
    """Compile a kernel for `capability` (90 for sm_90), specialised just as a launch with these arguments would be."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    options, signature, constants, attributes = kernel._pack_args(backend, dict(arguments), *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)


def resources_of(compiled: Any) -> Resources:
    """What one program of a compiled kernel occupies, by the assembler's own report."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptx, assembler = compiled.asm["ptx"], get_ptxas(compiled.metadata.target.arch)
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler.path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    registers, spilled = (int(re.findall(rf"(\d+) {what}", report)[0]) for what in ("registers", "bytes spill stores"))
    return Resources(compiled.metadata.shared, registers, spilled)
